"""The finished responses of one engine, and the vote among their matches with a history.

The hash and the table's shape are vLLM's, since they decide which entries are overwritten.
"""

from typing import Final

import numba
import numpy as np
from numpy.typing import NDArray

from ngramd.cli.tune.vllm_suffix.history import Int32Array, match_len

_KEY_LENS: Final = (4, 2)  # Each key length has its own table.
_WAYS: Final = 8  # Responses take turns at a bucket's entries.
_BUCKETS_MIN: Final = 16
_PROMPT_TOKENS_KEPT: Final = 3
_GOLDEN_RATIO: Final = -0x61C8864680B583EB  # 2**64 divided by the golden ratio, as an int64.
_NONE: Final = -1  # It marks an empty entry, and the end of a response.
_END_BITS: Final = 32  # An entry is (response number, end position), so later ones are greater.
_END_MASK: Final = (1 << _END_BITS) - 1

Int64Array = NDArray[np.int64]


class Corpus:
    def __init__(self, size: int) -> None:
        buckets = 1 << (max(_BUCKETS_MIN, size // 4) - 1).bit_length()
        self._text = np.full(size, _NONE, np.int32)
        self._tables = np.full((len(_KEY_LENS), buckets, _WAYS), _NONE, np.int64)
        self._scratch = np.empty((3, len(_KEY_LENS) * _WAYS), np.int64)
        self._responses = self._free = 0

    def add(self, history: Int32Array, prompt_len: int) -> None:
        """Store a response. It is never split: if it would pass the end, it wraps to the start."""
        size = len(self._text)
        kept = history[max(0, prompt_len - _PROMPT_TOKENS_KEPT, len(history) - size + 1) :]
        start = self._free if self._free + len(kept) < size else 0
        self._free = start + len(kept) + 1
        self._text[start : self._free] = np.append(kept, _NONE)
        _index(self._tables, kept, start, self._responses)
        self._responses += 1

    def improve(self, draft: Int32Array, history: Int32Array, own_match_len: int) -> None:
        """Write over `draft` if the vote is won by a longer match than the history's own."""
        _improve(self._text, self._tables, self._scratch, history, own_match_len, draft)


@numba.njit("(i4[::1], i8, i8, i8)")  # type: ignore[untyped-decorator]
def _bucket(tokens: Int32Array, end: int, key_len: int, buckets: int) -> int:
    digest = 0
    for position in range(end - 1, end - 1 - key_len, -1):
        digest = (digest ^ tokens[position]) * _GOLDEN_RATIO
    return (digest ^ (digest >> 29)) & (buckets - 1)


@numba.njit("(i8[:, :, ::1], i4[::1], i8, i8)")  # type: ignore[untyped-decorator]
def _index(tables: Int64Array, response: Int32Array, start: int, number: int) -> None:
    for table in range(len(_KEY_LENS)):
        for end in range(_KEY_LENS[table], len(response)):
            bucket = _bucket(response, end, _KEY_LENS[table], tables.shape[1])
            tables[table, bucket, number % _WAYS] = (number << _END_BITS) | (start + end)


@numba.njit("(i4[::1], i8[:, :, ::1], i4[::1], i8[::1], i8[::1])")  # type: ignore[untyped-decorator]
def _find_matches(
    text: Int32Array, tables: Int64Array, history: Int32Array, entries: Int64Array, lens: Int64Array
) -> int:
    """Collect the entries whose text still fits their key, and return how many there are."""
    found = 0
    for table in range(len(_KEY_LENS)):
        key_len = _KEY_LENS[table]
        if key_len > len(history):
            continue
        bucket = _bucket(history, len(history), key_len, tables.shape[1])
        for way in range(_WAYS):
            entry = tables[table, bucket, way]
            end = entry & _END_MASK
            is_new = entry != _NONE and text[end] >= 0
            for other in range(found):
                is_new &= entries[other] & _END_MASK != end
            if is_new:
                entries[found], lens[found] = entry, match_len(text, end, history)
                if lens[found] >= key_len:
                    found += 1
    return found


@numba.njit("(i4[::1], i8, i8)")  # type: ignore[untyped-decorator]
def _token_after(text: Int32Array, entry: int, offset: int) -> int:
    position = (entry & _END_MASK) + offset
    return text[position] if position < len(text) else _NONE


@numba.njit("(i4[::1], i8[::1], i8[::1], i8, i8, i8[::1])")  # type: ignore[untyped-decorator]
def _vote(
    text: Int32Array, entries: Int64Array, lens: Int64Array, len_min: int, k: int, left: Int64Array
) -> tuple[float, int, int]:
    """Let the matches of at least `len_min` vote token by token. Outvoted matches drop out.

    Return the winning votes per voter, an entry that was never outvoted, and its draft's length.
    """
    voters = 0
    for match in range(len(entries)):
        if lens[match] >= len_min:
            left[voters] = entries[match]
            voters += 1
    remaining, total, leader, length = voters, 0, 0, 0
    while length < k:
        most = 0
        for voter in range(remaining):
            token, votes = _token_after(text, left[voter], length), 0
            if token >= 0:
                for other in range(remaining):
                    votes += _token_after(text, left[other], length) == token
                if votes > most or (votes == most and left[voter] > leader):
                    most, leader = votes, left[voter]
        if not most:
            break
        chosen, agreed = _token_after(text, leader, length), 0
        for voter in range(remaining):
            if _token_after(text, left[voter], length) == chosen:
                left[agreed] = left[voter]
                agreed += 1
        remaining, total, length = agreed, total + most, length + 1
    return total / voters, leader, length


@numba.njit("(i4[::1], i8[:, :, ::1], i8[:, ::1], i4[::1], i8, i4[::1])")  # type: ignore[untyped-decorator]
def _improve(
    text: Int32Array,
    tables: Int64Array,
    scratch: Int64Array,
    history: Int32Array,
    own_match_len: int,
    draft: Int32Array,
) -> None:
    """Hold a vote for each length of match. The best score wins, and a tie goes to the longer."""
    found = _find_matches(text, tables, history, scratch[0], scratch[1])
    entries, lens = scratch[0, :found], scratch[1, :found]
    best_score, best_len, best_entry, draft_len = 0.0, 0, 0, 0
    tried_lens = 0  # It has a bit for each length.
    for len_min in lens:
        if not tried_lens & (1 << len_min):
            tried_lens |= 1 << len_min
            score, entry, length = _vote(text, entries, lens, len_min, len(draft), scratch[2])
            if score > best_score or (score == best_score and len_min > best_len):
                best_score, best_len, best_entry, draft_len = score, len_min, entry, length
    if best_len > own_match_len:
        for offset in range(len(draft)):
            is_filling = offset >= draft_len
            draft[offset] = history[-1] if is_filling else _token_after(text, best_entry, offset)
