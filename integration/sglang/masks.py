"""Unpack drafts as fixed-size trees with attention masks, as SGLang verifies them.

A tree has `width + 1` nodes. Node 0 is the history's end, and its token is left as 0. The result
has every row's int64 tokens, and then every row's square mask: `[i, j]` is 1 if j is i or its
ancestor.

Each unused node has token 0, and is a child of the node before it. As children of the root they
would be identical siblings, which a sampler that sums siblings' probabilities accepts too often.
"""

import functools
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from ngramd.shm.client.drafts import Drafts, packed_words, parent_offset_index, token_index
from ngramd.shm.limits import BRANCHED, DRAFT_LEN_MAX
from ngramd.shm.native import cpython
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.memory import clear, copy_bytes, read_at, struct_at
from ngramd.shm.native.structs import WORD_BYTES, Struct, struct

_TOKEN_BYTES: Final = 8


@struct
class _Token(Struct):
    value: int


@struct
class _MaskEntry(Struct):
    is_set: bool


def unpack_masked(drafts: Drafts, width: int = DRAFT_LEN_MAX) -> bytearray:
    """Unpack each draft's first `width` positions, or all if the step's k is less."""
    return compile_masks()(drafts._packed, len(drafts._packed), width)


@functools.cache
def compile_masks() -> Callable[[bytearray, int, int], bytearray]:
    return compile_entry(_unpack_masked)


def _unpack_masked(drafts: cpython.PyObject, size_bytes: int, width: int) -> Any:
    packed = cpython.bytearray_data(cpython.from_object(drafts))
    batch, k = read_at(np.int32, packed), read_at(np.int32, packed + WORD_BYTES)
    nodes = min(k, width) + 1
    has_parent_offsets = size_bytes == packed_words(batch, k, BRANCHED) * WORD_BYTES
    unpacked = cpython.new_bytearray(0, batch * nodes * (_TOKEN_BYTES + nodes))
    for row in range(batch if unpacked else 0):
        tokens = cpython.bytearray_data(unpacked) + row * nodes * _TOKEN_BYTES
        mask = cpython.bytearray_data(unpacked) + (batch * _TOKEN_BYTES + row * nodes) * nodes
        drafted = packed + token_index(batch, k, row) * WORD_BYTES
        parent_offsets = (
            packed + parent_offset_index(batch, k, row) * WORD_BYTES if has_parent_offsets else 0
        )
        _write_tree(tokens, mask, nodes, drafted, parent_offsets)
    return cpython.to_object(unpacked)


@kernel
def _write_tree(tokens: int, mask: int, nodes: int, drafted: int, parent_offsets: int) -> None:
    clear(mask, nodes * nodes)
    struct_at(_Token, tokens).value, struct_at(_MaskEntry, mask).is_set = 0, True
    for node in range(1, nodes):
        offset = (node - 1) * WORD_BYTES
        parent = node - 1 - (read_at(np.int32, parent_offsets + offset) if parent_offsets else 0)
        token = max(read_at(np.int32, drafted + offset), 0)
        struct_at(_Token, tokens + node * _TOKEN_BYTES).value = token
        copy_bytes(mask + node * nodes, mask + parent * nodes, nodes)
        struct_at(_MaskEntry, mask + node * nodes + node).is_set = True
