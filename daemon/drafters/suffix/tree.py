"""Keep the nodes of a draft tree that grows best first.

One list, sorted by cumulative probability, holds the tree's nodes and then the offers, which may
become nodes. No child is likelier than its parent, so a new offer never moves a node.
"""

from typing import Annotated, Final

import numpy as np

from ngramd.daemon.corpus.index.contexts import LEAD_LEN, Window, push
from ngramd.daemon.drafters.suffix.cursor import Copy, CopyCursor, set_copy
from ngramd.daemon.drafters.suffix.edit_cursor import EditCursor
from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import copy_struct
from ngramd.shm.native.structs import Int32, Struct, struct

ROOT: Final = -1  # The history's end.


@struct
class Node(Struct):
    cumulative: Int32  # The probability of the path to here, out of PROBABILITY_SCALE.
    confidence: Int32
    token: Int32
    parent: Int32
    depth: int  # 1 for a child of the root.
    occurrence: Copy  # Where the token was found.


@struct
class Tree(Struct):
    size: int  # How many nodes the tree has. New offers are children of the last.
    offered: int  # How many nodes and offers there are together.
    nodes: Annotated[list[Node], DRAFT_LEN_MAX]
    cursors: Annotated[list[CopyCursor], DRAFT_LEN_MAX + 1]  # After the root, and after each node.
    edit_cursors: Annotated[list[EditCursor], DRAFT_LEN_MAX + 1]  # The same, in a respelled copy.


@kernel
def node_at(tree: Tree, index: int) -> Node:
    return tree.nodes[np.uint64(index)]


@kernel
def cursor_after(tree: Tree, index: int) -> CopyCursor:
    return tree.cursors[np.uint64(index - ROOT)]


@kernel
def edit_cursor_after(tree: Tree, index: int) -> EditCursor:
    return tree.edit_cursors[np.uint64(index - ROOT)]


@inlined_kernel
def offer(
    tree: Tree, k: int, cumulative: int, confidence: int, token: int, occurrence: Copy
) -> None:
    """Offer a child of the tree's last node. Among equals, the earlier offer goes first."""
    index = tree.offered
    while index > tree.size and node_at(tree, index - 1).cumulative < cumulative:
        if index < k:
            copy_struct(node_at(tree, index), node_at(tree, index - 1))
        index -= 1
    if index < k:
        tree.offered = min(tree.offered + 1, k)
        node = node_at(tree, index)
        node.cumulative, node.confidence, node.token = cumulative, confidence, token
        node.parent = tree.size - 1
        node.depth = node_at(tree, tree.size - 1).depth + 1 if tree.size else 1
        set_copy(node.occurrence, occurrence.source, occurrence.position, occurrence.length)


@inlined_kernel
def load_path(tree: Tree, window: Window) -> None:
    """Replace the path to the previous node, in the window, with the path to the last node."""
    index = tree.size - 1
    last = node_at(tree, index)
    if last.parent != index - 1:
        ancestor = last.parent
        while ancestor != ROOT:
            node = node_at(tree, ancestor)
            window.tokens[np.uint64(LEAD_LEN + node.depth - 1)] = node.token
            ancestor = node.parent
        window.end = LEAD_LEN
        for _ in range(last.depth - 1):
            push(window, window.tokens[np.uint64(window.end)])
    push(window, last.token)
