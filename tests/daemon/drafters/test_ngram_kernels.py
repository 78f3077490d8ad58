"""Check the scan and the index against the oracle, with no daemon."""

import ctypes
import itertools
import random

import numba
import numpy as np
import pytest

from ngramd.daemon.drafters.ngram.drafter import find_continuation
from ngramd.daemon.drafters.ngram.index import Index, drop_index, extend_index
from ngramd.shm.native.memory import struct_at
from ngramd.shm.native.token_buffer import GUARD_WORDS
from tests.support.oracle import knotty_tokens, oracle_start, random_options

TIES = ["earliest", "latest"]


@numba.njit
def _run(address, tokens, lengths, stop_ends):
    """For each length, index up to its stop and then draft."""
    index = struct_at(Index, address)
    starts = np.empty_like(lengths)
    for step in range(len(lengths)):
        while index.ends_indexed < stop_ends[step]:
            extend_index(index, tokens, stop_ends[step], lengths[step], 1 << 30)
        starts[step] = find_continuation(index, tokens, lengths[step])
    entries = int(index.table.size * 0.6) - index.entries_left
    drop_index(index)
    return starts, entries


def run_drafter(history, rule, lengths, stop_ends):
    lookup_min, lookup_max, tie = rule
    index = Index(lookup_min, lookup_max, tie == "latest")
    # Guards that look like the history would be matched by a kernel that failed to discard them.
    guard = (history or [0])[-1:] * GUARD_WORDS
    tokens = np.array(guard + history + guard, np.int32)[GUARD_WORDS:]
    starts, entries = _run(ctypes.addressof(index), tokens, np.array(lengths), np.array(stop_ends))
    return starts.tolist(), entries


def check(history, rule, lengths, stop_ends):
    expected = [oracle_start(history[:length], *rule) for length in lengths]
    assert run_drafter(history, rule, lengths, stop_ends)[0] == expected, (history, rule)


@pytest.mark.parametrize("tie", TIES)
@pytest.mark.parametrize("lookup", [(1, 1), (1, 4), (2, 3), (3, 9)])
@pytest.mark.parametrize("unindexed", [0, 3, 99])
def test_every_short_history_gets_the_oracles_draft(tie, lookup, unindexed):
    for alphabet, length in [(2, 10), (3, 6)]:
        lengths = range(length + 1)
        stop_ends = [max(0, n - unindexed) for n in lengths]
        for history in itertools.product(range(alphabet), repeat=length):
            check(list(history), (*lookup, tie), lengths, stop_ends)


@pytest.mark.parametrize("seed", range(60))
def test_any_split_between_index_and_scan_gives_the_oracles_draft(seed):
    rng = random.Random(seed)
    options = random_options(rng)
    history = knotty_tokens(rng, rng.choice([60, 400, 2500]))
    lengths = sorted(rng.choices(range(len(history) + 1), k=60))
    stop_ends = [max(0, n - rng.choice([0, 0, 1, 15, 16, 17, 200, 9999])) for n in lengths]
    rule = (options.prompt_lookup_min, options.prompt_lookup_max, options.tie)
    check(history, rule, lengths, stop_ends)


@pytest.mark.parametrize("tie", ["earliest", pytest.param("latest", marks=pytest.mark.long)])
def test_the_longest_lookup_tells_lengths_apart_across_the_whole_tag(tie):
    history = [token for run in (1030, 1, 1023, 512, 1024, 1040) for token in [7] * run + [run]]
    lengths = [1029, 2056, 2057, 3594, 3595, 4618, 4620]
    check(history, (1, 1024, tie), lengths, lengths)


@pytest.mark.parametrize("tie", TIES)
def test_extreme_and_negative_ids_are_tokens_like_any_other(tie):
    rng = random.Random(0)
    history = rng.choices([0, -1, -2, 2**31 - 1, -(2**31)], k=600)
    check(history, (1, 6, tie), range(0, 600, 7), range(0, 600, 7))


@pytest.mark.parametrize("tie", TIES)
@pytest.mark.parametrize("period", [1, 2, 7])
def test_repeats_add_nothing_to_the_index(tie, period):
    def entries(length):
        history = [position % period for position in range(length)]
        return run_drafter(history, (1, 15, tie), [length], [length])[1]

    assert 0 < entries(100) == entries(100_000)
