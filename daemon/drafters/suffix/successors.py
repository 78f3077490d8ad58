"""Candidates that have followed the window's contexts before, as far as the tables tell."""

from typing import Final

from ngramd.daemon.corpus.contexts import (
    AFTER_NEW_TOKEN,
    AFTER_NEW_TOKEN_HASH,
    CONTEXT_LEN_MAX,
    GAPPED,
    LEVELS,
    RESPONSE_START,
    Window,
    gapped_hash,
    level_hash,
    level_len,
    start_hash,
)
from ngramd.daemon.corpus.table import (
    ENTRIES,
    Bucket,
    bucket_address,
    entries_of,
    entry_count,
    entry_position,
    entry_tag,
    summarize,
)
from ngramd.daemon.drafters.suffix.candidates import (
    CANDIDATES_MAX,
    NO_CANDIDATE,
    Candidates,
    add_candidate,
    candidate_at,
    find_candidate,
)
from ngramd.daemon.drafters.suffix.sources import CORPUS, Sources, prefetch_around
from ngramd.shm.native.arithmetic import count_bits, float32, lowest_bit, magnitude
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import prefetch, struct_at

_ANY_COUNT: Final = 1
_HABIT_COUNT: Final = 2  # Less than this says nothing about what follows a new token.


@kernel
def prefetch_buckets(sources: Sources, window: Window) -> None:
    for source in range(sources.count):
        table = sources.tables[source]
        for level in range(LEVELS):
            prefetch(bucket_address(table, level_hash(window, window.end, level)))
        prefetch(bucket_address(table, gapped_hash(window, window.end)))


@kernel
def add_successors(
    candidates: Candidates, sources: Sources, window: Window, response_len: int
) -> None:
    """Longer contexts go first, so a candidate's hint is from the longest that it has."""
    end = window.end
    if sources.count > CORPUS and 0 < response_len <= CONTEXT_LEN_MAX:
        context = start_hash(window, end, response_len)
        _read(candidates, sources, CORPUS, RESPONSE_START, context, response_len)
    for level in range(LEVELS - 1, -1, -1):
        context = level_hash(window, end, level)
        for source in range(sources.count):
            _read(candidates, sources, source, level, context, level_len(level))
    is_new_token = candidates.longest_contexts[0] + candidates.longest_contexts[1] == 0
    for source in range(sources.count):
        if candidates.longest_contexts[source] < 2:
            _read(candidates, sources, source, GAPPED, gapped_hash(window, end), 0)
        if is_new_token:
            _read(candidates, sources, source, AFTER_NEW_TOKEN, AFTER_NEW_TOKEN_HASH, 0)


@kernel
def _read(
    candidates: Candidates, sources: Sources, source: int, kind: int, context: int, length: int
) -> None:
    address = bucket_address(sources.tables[source], context)
    if entries_of(sources.tables[source], address, context):
        _read_entries(candidates, sources, source, kind, context, length)


@kernel
def _read_entries(
    candidates: Candidates, sources: Sources, source: int, kind: int, context: int, length: int
) -> None:
    table = sources.tables[source]
    address = bucket_address(table, context)
    bucket = struct_at(Bucket, address)
    entries, total, highest, latest = summarize(table, address, context)
    candidates.situation.sources[source].totals[kind] = magnitude(total)
    candidates.situation.sources[source].successors[kind] = magnitude(count_bits(entries))
    per_count = float32(1) / float32(total + 1)
    # Weighing every successor would take twice the time, for 0.3% more tokens a step.
    count_min = highest if candidates.longest_contexts[source] else (highest + 3) // 4
    count_min = max(count_min, _HABIT_COUNT if kind == AFTER_NEW_TOKEN else _ANY_COUNT)
    if entries and kind < LEVELS:
        candidates.longest_contexts[source] = max(candidates.longest_contexts[source], length)
    while entries:
        entry = lowest_bit(entries) & (ENTRIES - 1)
        entries &= entries - 1
        key, position = bucket.keys[entry], entry_position(table, bucket, entry)
        count = entry_count(key)
        number = find_candidate(candidates, entry_tag(key))
        if number == NO_CANDIDATE:
            is_stray = (count == 1) & (position != latest) & (total > 3)
            if (count < count_min) | is_stray | (candidates.count == CANDIDATES_MAX):
                continue
            number = add_candidate(candidates, entry_tag(key))
        candidate = candidate_at(candidates, number)
        evidence, hint = candidate.evidence.sources[source], candidate.hints[source]
        evidence.counts[kind] = magnitude(count)
        evidence.shares[kind] = float32(count) * per_count
        if hint.position == 0 or length > hint.length:
            hint.position, hint.length = position, length
            evidence.is_latest = position == latest
            prefetch_around(sources, source, position)
