"""Find a history's longest match with itself. vLLM scans for it, and hash chains find the same."""

from collections.abc import Sequence
from typing import Final

import numba
import numpy as np
from numpy.typing import NDArray

MATCH_LEN_MAX: Final = 24  # vLLM's `suffix_decoding_max_tree_depth`.

_LEVELS: Final = 4  # Level n chains the ends whose last 2**n tokens hash alike.
_SPARE_TOKENS: Final = 1024
_MULTIPLIER: Final = 0x2545F4914F6CDD1D

Int32Array = NDArray[np.int32]


class History:
    def __init__(self, prompt: Int32Array) -> None:
        self.prompt_len = self._len = len(prompt)
        self._tokens = prompt
        self._chained = 0
        self._make_room(self._len)

    @property
    def tokens(self) -> Int32Array:
        return self._tokens[: self._len]

    def extend(self, new_tokens: Sequence[int]) -> None:
        new_len = self._len + len(new_tokens)
        if new_len > len(self._tokens):
            self._make_room(new_len)
        self._tokens[self._len : new_len] = new_tokens
        self._len = new_len

    def draft(self, draft: Int32Array) -> int:
        """Copy what followed the latest of the longest matches, and return that match's length."""
        chained, self._chained = self._chained, self._len
        return int(_draft(self.tokens, self._latest, self._earlier, chained, draft))

    def _make_room(self, length: int) -> None:
        size = 1 << (length + _SPARE_TOKENS).bit_length()
        self._tokens = np.concatenate([self.tokens, np.empty(size - self._len, np.int32)])
        self._latest = np.zeros((_LEVELS, size), np.int32)  # [level, hash]. 0 ends a chain.
        self._earlier = np.zeros((_LEVELS, size + 1), np.int32)  # [level, end position]
        self._chained = 0


@numba.njit("(i4[::1], i4[:, ::1], i4[:, ::1], i8)")  # type: ignore[untyped-decorator]
def _chain(tokens: Int32Array, latest: Int32Array, earlier: Int32Array, chained: int) -> None:
    for end in range(chained + 1, len(tokens) + 1):
        digest = level = 0
        for key_len in range(1, min(end, 1 << (_LEVELS - 1)) + 1):
            digest = (digest + tokens[end - key_len]) * _MULTIPLIER
            if key_len == 1 << level:
                bucket = (digest >> 32) & (latest.shape[1] - 1)
                earlier[level, end] = latest[level, bucket]
                latest[level, bucket] = end
                level += 1


@numba.njit("(i4[::1], i8, i4[::1])")  # type: ignore[untyped-decorator]
def match_len(text: Int32Array, end: int, history: Int32Array) -> int:
    """Return how many of the tokens before `end` equal the history's last tokens."""
    length, length_max = 0, min(MATCH_LEN_MAX, end, len(history))
    while length < length_max and text[end - 1 - length] == history[len(history) - 1 - length]:
        length += 1
    return length


@numba.njit("(i4[::1], i4[:, ::1], i4[:, ::1], i8, i4[::1])")  # type: ignore[untyped-decorator]
def _draft(
    tokens: Int32Array, latest: Int32Array, earlier: Int32Array, chained: int, draft: Int32Array
) -> int:
    _chain(tokens, latest, earlier, chained)
    possible_len = MATCH_LEN_MAX
    for level in range(_LEVELS - 1, -1, -1):
        best_len, best_end = (1 << level) - 1, 0
        end = earlier[level, len(tokens)]
        while end and best_len < possible_len:
            length = match_len(tokens, end, tokens)
            if length > best_len:
                best_len, best_end = length, end
            end = earlier[level, end]
        if best_end:
            for offset in range(min(len(draft), len(tokens) - best_end)):
                draft[offset] = tokens[best_end + offset]
            return best_len
        possible_len = best_len
    return 0
