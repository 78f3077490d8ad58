"""Candidates that have followed the window's contexts before.

Each stage starts the loads of the next, so that the cache misses of all candidates overlap.
"""

import ctypes
from typing import Final

from ngramd.daemon.arithmetic import float32, magnitude
from ngramd.daemon.suffix.candidates import (
    CANDIDATES_MAX,
    NO_CANDIDATE,
    UNCHECKED,
    Candidate,
    Candidates,
    add_candidate,
    candidate_at,
    find_candidate,
    note_occurrence,
)
from ngramd.daemon.suffix.evidence import SourceEvidence
from ngramd.daemon.suffix.sources import (
    CORPUS,
    HISTORY,
    Sources,
    compare_context,
    prefetch_around,
    token_at,
)
from ngramd.daemon.suffix.table import (
    Bucket,
    bucket_address,
    entries_of,
    entry_count,
    entry_position,
    entry_tag,
    token_tag,
)
from ngramd.daemon.suffix.window import (
    CONTEXT_LEN_MAX,
    LEVELS,
    Window,
    context_hash,
    context_len,
    start_hash,
)
from ngramd.daemon.vectors import lowest_bit
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, clear, prefetch, struct_at

_START_LEVEL: Final = LEVELS  # Stands for the context that is the whole response.
_SOURCE_EVIDENCE_BYTES: Final = ctypes.sizeof(SourceEvidence)


@kernel
def prefetch_buckets(sources: Sources, window: Window) -> None:
    for level in range(LEVELS):
        context = context_hash(window, window.end, context_len(level))
        for source in range(sources.count):
            prefetch(bucket_address(sources.tables[source], context))


@kernel
def add_successors(
    candidates: Candidates, sources: Sources, window: Window, response_len: int
) -> None:
    """Longer contexts go first, so a candidate's hint is from the longest that it has."""
    if sources.count > CORPUS and 0 < response_len <= CONTEXT_LEN_MAX:
        context = start_hash(window, window.end, response_len)
        _read_bucket(candidates, sources, CORPUS, _START_LEVEL, context, response_len, 0)
    found = 0
    for level in range(LEVELS - 1, -1, -1):
        length = context_len(level)
        context = context_hash(window, window.end, length)
        for source in range(sources.count):
            found |= (
                _read_bucket(candidates, sources, source, level, context, length, found) << source
            )


@kernel
def check_hints(candidates: Candidates, sources: Sources, window: Window, prompt_len: int) -> None:
    """Read each hinted token from its source, and drop the evidence of hints that are wrong."""
    situation = candidates.situation
    for number in range(candidates.count):
        candidate = candidate_at(candidates, number)
        for source in range(sources.count):
            if candidate.hints[source].position == 0:
                continue
            evidence = candidate.evidence.sources[source]
            if _check_hint(candidate, candidates.tags[number], sources, source, window):
                situation.match_lens[source] = max(situation.match_lens[source], evidence.match_len)
            else:
                clear(address_of(evidence), _SOURCE_EVIDENCE_BYTES)
        candidate.evidence.is_from_response = candidate.hints[HISTORY].position >= max(
            prompt_len, 1
        )


@kernel
def _read_bucket(
    candidates: Candidates,
    sources: Sources,
    source: int,
    level: int,
    context: int,
    length: int,
    found: int,
) -> int:
    table = sources.tables[source]
    address = bucket_address(table, context)
    bucket = struct_at(Bucket, address)
    entries = entries_of(table, address, context)
    if entries == 0:
        return 0
    total = highest = latest = 0
    mask = entries
    while mask:
        entry = lowest_bit(mask) & 7
        mask &= mask - 1
        position = entry_position(table, bucket, entry)
        if position == 0:
            entries ^= 1 << entry
            continue
        total += entry_count(bucket.keys[entry])
        highest = max(highest, entry_count(bucket.keys[entry]))
        latest = max(latest, position)
    if level == _START_LEVEL:
        candidates.situation.start_total = magnitude(total)
    else:
        candidates.situation.totals[source * LEVELS + level] = magnitude(total)
    per_count = float32(1) / float32(total + 1)
    while entries:
        entry = lowest_bit(entries) & 7
        entries &= entries - 1
        key, position = bucket.keys[entry], entry_position(table, bucket, entry)
        count = entry_count(key)
        number = find_candidate(candidates, entry_tag(key))
        if number == NO_CANDIDATE:
            # Weighing every successor would take twice the time, for 0.3% more tokens a step.
            is_minor = count < highest if found >> source & 1 else count * 4 < highest
            is_stray = count == 1 and position != latest and total > 3
            if is_minor or is_stray or candidates.count >= CANDIDATES_MAX:
                continue
            number = add_candidate(candidates, entry_tag(key))
        candidate = candidate_at(candidates, number)
        evidence = candidate.evidence.sources[source]
        if level == _START_LEVEL:
            candidate.evidence.start_count = magnitude(count)
            candidate.evidence.start_share = float32(count) * per_count
        else:
            evidence.counts[level] = magnitude(count)
            evidence.shares[level] = float32(count) * per_count
        if length > candidate.hints[source].length:
            candidate.hints[source].position = position
            candidate.hints[source].length = length
            evidence.is_latest = position == latest
            prefetch_around(sources, source, position)
    return 1


@kernel
def _check_hint(
    candidate: Candidate, tag: int, sources: Sources, source: int, window: Window
) -> bool:
    hint = candidate.hints[source]
    token = token_at(sources, source, hint.position)
    if token < 0 or token_tag(token) != tag or candidate.token not in (UNCHECKED, token):
        return False
    matched, near = compare_context(sources, source, hint.position, window)
    if matched < hint.length:
        return False
    candidate.token = token
    note_occurrence(candidate, source, hint.position, matched)
    evidence = candidate.evidence.sources[source]
    evidence.match_len = magnitude(matched)
    evidence.near_agreement = magnitude(near)
    evidence.age = magnitude(sources.tables[source].end - hint.position) / 4
    return True
