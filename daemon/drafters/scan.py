"""Find the longest earlier occurrence of a history's suffix, with no index.

Each vector of ends is filtered on two tokens: the suffix's last, and the first of the shortest
match that would still be an improvement. Both scans cover at least the ends from `first_end` on,
and return the match's end, or 0.
"""

from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array
from ngramd.shm.native.vectors import VECTOR_LEN, highest_bit, lowest_bit, match_len, token_mask


@kernel
def scan_for_earliest(
    tokens: Int32Array, length: int, first_end: int, len_min: int, len_max: int
) -> int:
    best_end = 0
    vector = max(first_end, len_min)
    while vector < length and len_min <= len_max:
        vector, candidates = _next_candidates(tokens, length, len_min, vector, length, VECTOR_LEN)
        while candidates:
            end = vector + lowest_bit(candidates)
            candidates &= candidates - 1
            matched = match_len(tokens, end, length, len_max) if end < length else 0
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
    """The first vector in the range that has candidates, and their mask."""
    last = tokens[length - 1]
    first = tokens[length - len_min]
    vector = start
    while (stop - vector) * stride > 0:
        mask = token_mask(tokens, vector - 1, last) & token_mask(tokens, vector - len_min, first)
        if mask:
            return vector, mask
        vector += stride
    return vector, 0
