"""Combine the index with a scan of what it does not cover yet."""

from typing import Final

from ngramd.daemon.drafters.matching import VECTOR_LEN, scan_for_earliest, scan_for_latest
from ngramd.daemon.drafters.ngram.index import Index, look_up
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array, prefetch, word_address

# Shorter histories are only scanned. `benchmarks/scan_threshold.py` measures the break-even.
INDEXED_LEN_MIN: Final = 1024
# New tokens are indexed this many at a time, after the reply. Scanning them is nearly free.
UNINDEXED_LEN_MAX: Final = 32


@kernel
def find_continuation(index: Index, tokens: Int32Array, length: int) -> int:
    """Where in the history the draft starts, or `length` if no suffix occurs earlier."""
    end, matched = look_up(index, tokens, length)
    # What is scanned lies after what is indexed, so it wins a tie only if the latest does.
    if index.latest:
        len_min = max(index.len_min, matched)
        scanned = scan_for_latest(tokens, length, index.ends_indexed, len_min, index.len_max)
    else:
        len_min = max(index.len_min, matched + 1)
        scanned = scan_for_earliest(tokens, length, index.ends_indexed, len_min, index.len_max)
    return scanned or end or length


@kernel
def prefetch_tail(tokens: Int32Array, length: int) -> None:
    """Start loading the end of the history, which every draft reads."""
    for position in range(length - UNINDEXED_LEN_MAX - VECTOR_LEN, length + VECTOR_LEN, VECTOR_LEN):
        prefetch(word_address(tokens, position))


@kernel
def wants_indexing(index: Index, length: int) -> bool:
    return length >= INDEXED_LEN_MIN and length - index.ends_indexed >= UNINDEXED_LEN_MAX
