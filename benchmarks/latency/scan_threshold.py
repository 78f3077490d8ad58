"""Find the history length from which an index is cheaper than a scan.

It times the drafter alone, in this process: for each step, a look-up and the indexing of two new
tokens, over a batch of 32 requests. The prompt's indexing is left out, as a prefill hides it.
"""

import ctypes
import time
from pathlib import Path
from typing import Final

import click
import numba
import numpy as np
from numpy.typing import NDArray

from benchmarks.support.common import (
    cut_windows,
    load_text,
    print_heading,
    print_row,
    traces_argument,
)
from ngramd.daemon.drafters.ngram.drafter import (
    INDEXED_LEN_MIN,
    UNINDEXED_LEN_MAX,
    find_continuation,
)
from ngramd.daemon.drafters.ngram.index import Index, drop_index, extend_index
from ngramd.shm.native.memory import struct_at
from ngramd.shm.native.token_buffer import GUARD_WORDS

BATCH: Final = 32
STEPS: Final = 32
NEW_TOKENS: Final = 2
ROUNDS: Final = 200
LOOKUPS: Final = ((5, 15), (1, 8))
HISTORY_LENS: Final = (64, 128, 256, 512, 1024, 2048, 4096, 16384)
_INDEX_BYTES: Final = ctypes.sizeof(Index)


@numba.njit  # type: ignore[untyped-decorator]
def _run(
    address: int, windows: NDArray[np.int32], lengths: NDArray[np.int64], use_index: bool
) -> int:
    checksum = 0
    for length in lengths:
        for row in range(len(windows)):
            index = struct_at(Index, address + row * _INDEX_BYTES)
            tokens = windows[row, GUARD_WORDS:]
            checksum += find_continuation(index, tokens, length)
            while use_index and length - index.ends_indexed >= UNINDEXED_LEN_MAX:
                extend_index(index, tokens, length, len(tokens), 1 << 30)
    return checksum


@numba.njit  # type: ignore[untyped-decorator]
def _drop(address: int) -> None:
    for row in range(BATCH):
        drop_index(struct_at(Index, address + row * _INDEX_BYTES))


def time_draft_ns(
    windows: NDArray[np.int32], history_len: int, lookup: tuple[int, int], use_index: bool
) -> tuple[float, int]:
    indexes = (Index * BATCH)(*[Index(*lookup)] * BATCH)
    address = ctypes.addressof(indexes)
    stop = history_len + STEPS * NEW_TOKENS
    _run(address, windows, np.array([history_len]), use_index)
    lengths = np.arange(history_len + NEW_TOKENS, stop + 1, NEW_TOKENS)
    began_ns = time.perf_counter_ns()
    checksum = _run(address, windows, lengths, use_index)
    elapsed_ns = time.perf_counter_ns() - began_ns
    _drop(address)
    return elapsed_ns / (STEPS * BATCH), checksum


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    text = load_text(traces)
    rng = np.random.default_rng(0)
    columns = [f"{way}, {low} to {high}" for low, high in LOOKUPS for way in ("scan", "index")]
    print_heading("history", *columns)
    for history_len in HISTORY_LENS:
        width = history_len + STEPS * NEW_TOKENS + 2 * GUARD_WORDS
        times_ns = []
        for _ in range(ROUNDS):
            windows = cut_windows(text, BATCH, width, rng)
            row = []
            for lookup in LOOKUPS:
                scan_ns, scanned = time_draft_ns(windows, history_len, lookup, use_index=False)
                index_ns, indexed = time_draft_ns(windows, history_len, lookup, use_index=True)
                if scanned != indexed:
                    raise click.ClickException("the scan and the index disagree")
                row += [scan_ns, index_ns]
            times_ns.append(row)
        print_row(history_len, *(f"{median:.0f}" for median in np.median(times_ns, axis=0)))
    click.echo(f"\nMedian ns per draft. The drafter indexes from {INDEXED_LEN_MIN} tokens on.")


if __name__ == "__main__":
    main()
