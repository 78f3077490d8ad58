"""Gather candidates: from the copy in hand, from a broken one, and from the tables."""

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
    candidate_for,
    find_candidate,
    note_occurrence,
)
from ngramd.daemon.drafters.suffix.sources import (
    CORPUS,
    Sources,
    compare_context,
    find_token,
    position_after,
    prefetch_around,
    token_at,
)
from ngramd.daemon.drafters.suffix.trail import Trail
from ngramd.shm.native.arithmetic import count_bits, float32, lowest_bit, magnitude
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import prefetch, struct_at

_SKIPPED_LEN_MAX: Final = 48  # How far past a break the copy is looked for.
_SHORT_EDIT_LEN: Final = 4  # Only so long is a resumption with no matching token worth a guess.
_ANY_COUNT: Final = 1
_HABIT_COUNT: Final = 2  # Less than this says nothing about what follows a new token.


@kernel
def add_current_copy(candidates: Candidates, trail: Trail, sources: Sources) -> None:
    current = trail.current
    token = token_at(sources, current.source, current.position)
    if token >= 0:
        candidate = candidate_for(candidates, token)
        candidate.evidence.copy_len = candidates.situation.copy_len = magnitude(current.length)
        note_occurrence(candidate, current.source, current.position, current.length)


@kernel
def add_resumptions(candidates: Candidates, trail: Trail, sources: Sources, window: Window) -> None:
    source, position = trail.broken.source, trail.broken.position
    if position == 0:
        return
    candidates.situation.broken_copy_len = magnitude(trail.broken.length)
    candidates.situation.edit_nearness = _nearness(trail.edit_len)
    if trail.edit_len <= _SHORT_EDIT_LEN:
        token = token_at(sources, source, position)
        if token >= 0:
            candidate = candidate_for(candidates, token)
            candidate.evidence.resumes_at_break = 1
            note_occurrence(candidate, source, position, 0)
        token = token_at(sources, source, trail.aligned)
        if token >= 0:
            candidate = candidate_for(candidates, token)
            candidate.evidence.resumes_aligned = 1
            note_occurrence(candidate, source, trail.aligned, 0)
    position, matched, skipped = _best_match_after(sources, source, position, window)
    token = token_at(sources, source, position)
    if token >= 0:
        candidate = candidate_for(candidates, token)
        candidate.evidence.resumed_match_len = magnitude(matched)
        candidate.evidence.resumed_nearness = _nearness(skipped)
        candidate.evidence.resumes_aligned += position == trail.aligned
        note_occurrence(candidate, source, position, matched)


@kernel
def _best_match_after(
    sources: Sources, source: int, start: int, window: Window
) -> tuple[int, int, int]:
    """The position, length and distance of the nearest longest match that ends after `start`."""
    best_position = best_len = best_distance = distance = 0
    while distance < _SKIPPED_LEN_MAX:
        mask, length = find_token(sources, source, start, window.tokens[window.end - 1])
        if length <= 0:
            break
        while mask:
            offset = lowest_bit(mask)
            mask &= mask - 1
            position = position_after(sources, source, start + offset)
            if token_at(sources, source, position) >= 0:
                matched, _ = compare_context(sources, source, position, window)
                if matched > best_len:
                    best_position, best_len, best_distance = position, matched, distance + offset
        distance += length
        start = position_after(sources, source, start + length - 1)
    return best_position, best_len, best_distance


@kernel
def _nearness(distance: int) -> float:
    return 2 - magnitude(distance)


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
