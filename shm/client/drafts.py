"""The result of a step."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ngramd.shm.client.state import PACKED_HEADER_WORDS
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.cpython import (
    PyObject,
    bytearray_data,
    from_object,
    new_int,
    new_list,
    release_object,
    set_list_item,
    to_object,
)
from ngramd.shm.native.memory import read_at
from ngramd.shm.native.structs import WORD_BYTES
from ngramd.shm.wire.records import CONFIDENCE_SCALE


class Drafts:
    """One draft for each request of a step, in the step's order. Later steps leave it as it is."""

    __slots__ = ("_packed",)

    def __init__(self, packed: bytearray) -> None:
        self._packed = packed

    @property
    def tokens(self) -> NDArray[np.int32]:
        """int32 `[batch, k]`, padded with -1."""
        packed = np.frombuffer(self._packed, np.int32)
        batch, k = packed[:PACKED_HEADER_WORDS].tolist()
        first = PACKED_HEADER_WORDS + batch
        return packed[first : first + batch * k].reshape(batch, k)

    @property
    def confidences(self) -> NDArray[np.float32]:
        """float32 `[batch, k]`: each token's chance of being right if those before it are.

        Padding is 0, and so are the rows of the `ngram` drafter, which gives none.
        """
        packed = np.frombuffer(self._packed, np.int32)
        batch, k = packed[:PACKED_HEADER_WORDS].tolist()
        scaled = packed[PACKED_HEADER_WORDS + batch + batch * k :]
        if len(scaled) == 0:
            return np.zeros((batch, k), np.float32)
        return np.divide(scaled, CONFIDENCE_SCALE, dtype=np.float32).reshape(batch, k)

    @property
    def lengths(self) -> NDArray[np.int32]:
        """int32 `[batch]`."""
        packed = np.frombuffer(self._packed, np.int32)
        return packed[PACKED_HEADER_WORDS : PACKED_HEADER_WORDS + packed[0]]

    def tolist(self) -> list[list[int]]:
        """The drafts without their padding."""
        return compile_unpack()(self._packed)

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        return f"Drafts({self.tolist()})"


@functools.cache
def compile_unpack() -> Callable[[bytearray], list[list[int]]]:
    return compile_entry(_unpack)


def _unpack(packed: PyObject) -> Any:
    header = bytearray_data(from_object(packed))
    batch = read_at(np.int32, header)
    k = read_at(np.int32, header + WORD_BYTES)
    lengths = header + PACKED_HEADER_WORDS * WORD_BYTES
    tokens = lengths + batch * WORD_BYTES
    drafts = new_list(batch)
    for row in range(batch if drafts else 0):
        # Clamped, because the caller can write to `Drafts.lengths`.
        length = max(0, min(k, read_at(np.int32, lengths + row * WORD_BYTES)))
        draft = _to_list(tokens + row * k * WORD_BYTES, length)
        if draft == 0:
            release_object(drafts)
            return to_object(0)
        set_list_item(drafts, row, draft)
    return to_object(drafts)


@kernel
def _to_list(tokens: int, length: int) -> int:
    """Return 0 if memory ran out."""
    draft: int = new_list(length)
    for index in range(length if draft else 0):
        token = new_int(read_at(np.int32, tokens + index * WORD_BYTES))
        if token == 0:
            release_object(draft)
            return 0
        set_list_item(draft, index, token)
    return draft
