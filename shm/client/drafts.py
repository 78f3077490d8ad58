"""Pack a step's drafts into int32 words, and read them back as `Drafts`.

The words are: batch, k, each row's length, and then up to three sections with k words per row. They
hold the tokens, their confidences, and their parent offsets: how many draft positions lie between a
token and its parent. The last two are left out until a request needs them, and read as 0.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from ngramd.shm.limits import BRANCHED, PADDING, SCORED
from ngramd.shm.native import cpython
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.memory import read_at, words
from ngramd.shm.native.structs import WORD_BYTES
from ngramd.shm.native.token_buffer import TokenBuffer
from ngramd.shm.wire.records import CONFIDENCE_SCALE

_HEADER_WORDS: Final = 2
_HEADER: Final = struct.Struct("ii")


@kernel
def length_index(row: int) -> int:
    return _HEADER_WORDS + row


@kernel
def token_index(batch: int, k: int, row: int) -> int:
    return length_index(batch) + row * k


@kernel
def confidence_index(batch: int, k: int, row: int) -> int:
    return token_index(batch, k, batch + row)


@kernel
def parent_offset_index(batch: int, k: int, row: int) -> int:
    return confidence_index(batch, k, batch + row)


@kernel
def packed_words(batch: int, k: int, sections: int) -> int:
    return token_index(batch, k, sections * batch)


@kernel
def clear_drafts(buffer: TokenBuffer, batch: int, k: int, sections: int) -> None:
    packed = words(buffer.span)
    packed[0], packed[1] = batch, k
    first_token, first_confidence = token_index(batch, k, 0), confidence_index(batch, k, 0)
    buffer.length = packed_words(batch, k, sections)
    packed[_HEADER_WORDS:first_token] = 0
    packed[first_token:first_confidence] = PADDING
    packed[first_confidence : buffer.length] = 0


class Drafts:
    """One draft for each request of a step, in the step's order. Later steps leave it as it is."""

    __slots__ = ("_packed",)

    def __init__(self, packed: bytearray) -> None:
        self._packed = packed

    @property
    def tokens(self) -> NDArray[np.int32]:
        """The drafted tokens, as int32 `[batch, k]`, padded with -1."""
        packed = np.frombuffer(self._packed, np.int32)
        batch, k = packed[:_HEADER_WORDS].tolist()
        first = token_index(batch, k, 0)
        return packed[first : first + batch * k].reshape(batch, k)

    @property
    def confidences(self) -> NDArray[np.float32]:
        """Each token's probability of being right if its ancestors are, as float32 `[batch, k]`.

        Padding is 0, and so are the rows of a drafter that gives none, such as `ngram`.
        """
        if (scaled := self._read_section(SCORED)) is None:
            return np.zeros(self.tokens.shape, np.float32)
        return np.divide(scaled, CONFIDENCE_SCALE, dtype=np.float32)

    @property
    def parents(self) -> NDArray[np.int32]:
        """The draft position of each token's parent, as int32 `[batch, k]`.

        It is -1 for a child of the history's end, and for padding. A chain's are -1, 0, 1, ...
        """
        tokens, parent_offsets = self.tokens, self._read_section(BRANCHED)
        before = np.arange(-1, tokens.shape[1] - 1, dtype=np.int32)
        parents = before if parent_offsets is None else before - parent_offsets
        return np.where(tokens == PADDING, np.int32(-1), parents)

    @property
    def lengths(self) -> NDArray[np.int32]:
        """The number of tokens in each draft, as int32 `[batch]`."""
        packed = np.frombuffer(self._packed, np.int32)
        return packed[_HEADER_WORDS : length_index(packed[0])]

    def tolist(self) -> list[list[int]]:
        """Return the drafts as lists, without their padding."""
        return compile_unpack()(self._packed)

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        return f"Drafts({self.tolist()})"

    def _read_section(self, section: int) -> NDArray[np.int32] | None:
        """Return the section that SCORED or BRANCHED adds, or None if it was left out."""
        batch, k = _HEADER.unpack_from(self._packed)
        first = packed_words(batch, k, section - 1) * WORD_BYTES
        if first >= len(self._packed):
            return None
        return np.frombuffer(self._packed, np.int32, batch * k, first).reshape(batch, k)


@functools.cache
def compile_unpack() -> Callable[[bytearray], list[list[int]]]:
    return compile_entry(_unpack)


def _unpack(packed: cpython.PyObject) -> Any:
    header = cpython.bytearray_data(cpython.from_object(packed))
    batch = read_at(np.int32, header)
    k = read_at(np.int32, header + WORD_BYTES)
    drafts = cpython.new_list(batch)
    for row in range(batch if drafts else 0):
        # Clamped, because the caller can write to `Drafts.lengths`.
        length = max(0, min(k, read_at(np.int32, header + length_index(row) * WORD_BYTES)))
        draft = _to_list(header + token_index(batch, k, row) * WORD_BYTES, length)
        if draft == 0:
            cpython.release_object(drafts)
            return cpython.to_object(0)
        cpython.set_list_item(drafts, row, draft)
    return cpython.to_object(drafts)


@kernel
def _to_list(tokens: int, length: int) -> int:
    """Return a new Python list of the tokens, or 0 if memory ran out."""
    draft: int = cpython.new_list(length)
    for index in range(length if draft else 0):
        token = cpython.new_int(read_at(np.int32, tokens + index * WORD_BYTES))
        if token == 0:
            cpython.release_object(draft)
            return 0
        cpython.set_list_item(draft, index, token)
    return draft
