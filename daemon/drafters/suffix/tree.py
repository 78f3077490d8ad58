"""The nodes of a tree that grows best first.

One list, sorted by running chance, holds the nodes that are taken and then those on offer. No child
is likelier than its parent, so an offer never moves a node that is taken.
"""

import ctypes
from typing import Annotated, Final

import numpy as np

from ngramd.daemon.corpus.index.contexts import LEAD_LEN, Window, push
from ngramd.daemon.drafters.suffix.cursor import Copy, CopyCursor, set_copy
from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import address_of, copy_bytes
from ngramd.shm.native.structs import Int32, Struct, struct

ROOT: Final = -1  # The history's end.


@struct
class Node(Struct):
    running: Int32  # The chance that it is right, with its ancestors. Out of PROBABILITY_SCALE.
    confidence: Int32
    token: Int32
    parent: Int32
    depth: int  # 1 for a child of the root.
    occurrence: Copy  # Where the token was found.


@struct
class Tree(Struct):
    size: int  # The nodes that are taken. The last of them is the one whose children are offered.
    offered: int  # With those.
    nodes: Annotated[list[Node], DRAFT_LEN_MAX]
    cursors: Annotated[list[CopyCursor], DRAFT_LEN_MAX + 1]  # After the root, and after each node.


_NODE_BYTES: Final = ctypes.sizeof(Node)


@kernel
def node_at(tree: Tree, place: int) -> Node:
    return tree.nodes[np.uint64(place)]


@kernel
def cursor_after(tree: Tree, place: int) -> CopyCursor:
    return tree.cursors[np.uint64(place - ROOT)]


@inlined_kernel
def offer(tree: Tree, k: int, running: int, confidence: int, token: int, occurrence: Copy) -> None:
    """A child of the last node taken. Among equals, the earlier offer goes first."""
    place = tree.offered
    while place > tree.size and node_at(tree, place - 1).running < running:
        if place < k:
            target = address_of(node_at(tree, place))
            copy_bytes(target, target - _NODE_BYTES, _NODE_BYTES)
        place -= 1
    if place < k:
        tree.offered = min(tree.offered + 1, k)
        node = node_at(tree, place)
        node.running, node.confidence, node.token = running, confidence, token
        node.parent = tree.size - 1
        node.depth = node_at(tree, tree.size - 1).depth + 1 if tree.size else 1
        set_copy(node.occurrence, occurrence.source, occurrence.position, occurrence.length)


@inlined_kernel
def show_path(tree: Tree, window: Window) -> None:
    """Make the window, which ends with the last node but one, end with the last."""
    place = tree.size - 1
    last = node_at(tree, place)
    if last.parent != place - 1:
        ancestor = last.parent
        while ancestor != ROOT:
            node = node_at(tree, ancestor)
            window.tokens[np.uint64(LEAD_LEN + node.depth - 1)] = node.token
            ancestor = node.parent
        window.end = LEAD_LEN
        for _ in range(last.depth - 1):
            push(window, window.tokens[np.uint64(window.end)])
    push(window, last.token)
