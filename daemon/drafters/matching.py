"""Find matches in a history, 16 tokens at a time. Bit i of a mask is for a vector's i-th token.

A vector may overhang its history by up to the guard words of a `TokenBuffer`. Callers discard the
bits of what lies outside.

The scans find the longest earlier occurrence of the history's last tokens without an index. They
consider at least the matches that end at `first_end` or later, and return the best one's end, or 0.
"""

from typing import Final

from ngramd.shm.native.arithmetic import highest_bit, lowest_bit
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array, word_address
from ngramd.shm.native.token_buffer import GUARD_WORDS
from ngramd.shm.native.vectors import Vector, as_bits, load_vector

VECTOR_LEN: Final = GUARD_WORDS
_FULL_MASK: Final = (1 << VECTOR_LEN) - 1


@kernel
def tokens_from(tokens: Int32Array, start: int) -> Vector:
    return load_vector(word_address(tokens, start), VECTOR_LEN)


@kernel
def token_mask(tokens: Int32Array, start: int, token: int) -> int:
    return int(as_bits(tokens_from(tokens, start) == token))


@kernel
def agreeing_tail(agreement: int) -> int:
    """Return how many consecutive tokens at a vector's end are equal, given their mask."""
    return VECTOR_LEN - 1 - highest_bit(agreement ^ _FULL_MASK)


@kernel
def match_len(tokens: Int32Array, earlier_end: int, end: int, len_max: int) -> int:
    """Return how many tokens before `earlier_end` equal those before `end`, up to `len_max`."""
    limit = min(len_max, earlier_end)
    matched = 0
    while matched < limit:
        earlier = tokens_from(tokens, earlier_end - matched - VECTOR_LEN)
        agreement = as_bits(earlier == tokens_from(tokens, end - matched - VECTOR_LEN))
        if agreement != _FULL_MASK:
            return min(limit, matched + agreeing_tail(agreement))
        matched += VECTOR_LEN
    return limit


@kernel
def scan_for_earliest(
    tokens: Int32Array, length: int, first_end: int, len_min: int, len_max: int
) -> int:
    return scan_between(tokens, length, first_end, length, len_min, len_max)


@kernel
def scan_between(
    tokens: Int32Array, length: int, first_end: int, stop: int, len_min: int, len_max: int
) -> int:
    """Scan for the earliest of the longest matches that end before `stop`."""
    best_end = 0
    vector = max(first_end, len_min)
    while vector < stop and len_min <= len_max:
        vector, candidates = _next_candidates(tokens, length, len_min, vector, stop, VECTOR_LEN)
        while candidates:
            end = vector + lowest_bit(candidates)
            candidates &= candidates - 1
            matched = match_len(tokens, end, length, len_max) if end < stop else 0
            if matched >= len_min:
                best_end, len_min = end, matched + 1
        vector += VECTOR_LEN
    return best_end


@kernel
def scan_for_latest(
    tokens: Int32Array, length: int, first_end: int, len_min: int, len_max: int
) -> int:
    best_end = 0
    vector = length - VECTOR_LEN
    while vector + VECTOR_LEN > max(first_end, len_min) and len_min <= len_max:
        stop = max(first_end, len_min) - VECTOR_LEN
        vector, candidates = _next_candidates(tokens, length, len_min, vector, stop, -VECTOR_LEN)
        while candidates:
            bit = highest_bit(candidates)
            candidates ^= 1 << bit
            matched = match_len(tokens, vector + bit, length, len_max)
            if matched >= len_min:
                best_end, len_min = vector + bit, matched + 1
        vector -= VECTOR_LEN
    return best_end


@kernel
def _next_candidates(
    tokens: Int32Array, length: int, len_min: int, start: int, stop: int, stride: int
) -> tuple[int, int]:
    """Return the start of the first vector in the range that may hold a match's end, and a mask.

    The filter compares two tokens: the history's last, and the first of the shortest match that
    would still be an improvement.
    """
    last = tokens[length - 1]
    first = tokens[length - len_min]
    vector = start
    while (stop - vector) * stride > 0:
        mask = token_mask(tokens, vector - 1, last) & token_mask(tokens, vector - len_min, first)
        if mask:
            return vector, mask
        vector += stride
    return vector, 0
