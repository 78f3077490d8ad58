"""Gather candidates from the current copy, from a broken copy, and from the count tables."""

from typing import Final

from ngramd.daemon.corpus.index import contexts
from ngramd.daemon.corpus.index.table import (
    ENTRIES,
    Bucket,
    entries_at,
    entries_of,
    entry_count,
    entry_position,
    entry_tag,
    summarize,
)
from ngramd.daemon.drafters.suffix.candidates import (
    NO_CANDIDATE,
    Candidates,
    add_candidate,
    add_match,
    candidate_at,
    find_candidate,
)
from ngramd.daemon.drafters.suffix.cursor import CopyCursor
from ngramd.daemon.drafters.suffix.sources import (
    CORPUS,
    Sources,
    bucket_for,
    compare_context,
    find_token,
    position_after,
    prefetch_around,
    prefetch_bucket,
    token_at,
)
from ngramd.shm.native.arithmetic import count_bits, float32, lowest_bit, magnitude
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import struct_at
from ngramd.shm.native.vectors import as_bits, load_vector

_RESUME_DISTANCE_MAX: Final = 48  # A broken copy is searched for this far past the break.
_SHORT_EDIT_LEN: Final = 4  # After a longer edit, a copy resumes only where some token matches.
# After a context with a higher total, a successor seen once counts only if it is the latest.
_RARE_CONTEXT_TOTAL: Final = 3
_AFTER_NEW_COUNT_MIN: Final = 2  # A lower count says nothing about what follows a new token.


@inlined_kernel
def add_current_copy(candidates: Candidates, cursor: CopyCursor, sources: Sources) -> None:
    current = cursor.current
    token = token_at(sources, current.source, current.position)
    if token >= 0:
        evidence = add_match(candidates, token, current.source, current.position, current.length)
        evidence.copy_len = candidates.situation.copy_len = magnitude(current.length)


@inlined_kernel
def add_resumptions(
    candidates: Candidates, cursor: CopyCursor, sources: Sources, window: contexts.Window
) -> None:
    """Add the tokens at which a broken copy might resume."""
    source, position = cursor.broken.source, cursor.broken.position
    if position == 0:
        return
    candidates.situation.broken_copy_len = magnitude(cursor.broken.length)
    candidates.situation.edit_nearness = _nearness(cursor.edit_len)
    if cursor.edit_len <= _SHORT_EDIT_LEN:
        token = token_at(sources, source, position)
        if token >= 0:
            add_match(candidates, token, source, position, 0).resumes_at_break = 1
        token = token_at(sources, source, cursor.aligned)
        if token >= 0:
            add_match(candidates, token, source, cursor.aligned, 0).resumes_aligned = 1
    position, matched, distance = _best_match_after(sources, source, position, window)
    token = token_at(sources, source, position)
    if token >= 0:
        evidence = add_match(candidates, token, source, position, matched)
        evidence.resumed_match_len = magnitude(matched)
        evidence.resumed_nearness = _nearness(distance)
        evidence.resumes_aligned += position == cursor.aligned


@kernel
def _best_match_after(
    sources: Sources, source: int, start: int, window: contexts.Window
) -> tuple[int, int, int]:
    """Return the position, length and distance of the nearest longest match after `start`."""
    best_position = best_len = best_distance = distance = 0
    while distance < _RESUME_DISTANCE_MAX:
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
def start_probing(candidates: Candidates, sources: Sources, window: contexts.Window) -> None:
    candidates.probing = (1 << sources.count) - 1
    for source in range(sources.count):
        candidates.depths[source] = 0
        for level in range(contexts.SHORT_LEVELS):
            prefetch_bucket(sources, source, contexts.level_hash(window, window.end, level))


@inlined_kernel
def probe(candidates: Candidates, sources: Sources, window: contexts.Window) -> bool:
    """Try the next longer context in each table, as counting did. Return whether it prefetched."""
    probing, is_loading, end = candidates.probing, False, window.end
    candidates.probing = 0
    for source in range(sources.count):
        if not probing >> source & 1:
            continue
        level = max(candidates.depths[source], contexts.SHORT_LEVELS - 1)
        entries = _entries_after(sources, source, contexts.level_hash(window, end, level))
        if entries:
            candidates.depths[source] = level + 1
            if entries & (entries - 1) and level + 1 < contexts.LEVELS:
                prefetch_bucket(sources, source, contexts.level_hash(window, end, level + 1))
                candidates.probing |= 1 << source
                is_loading = True
        elif level < contexts.SHORT_LEVELS:
            entries = _entries_after(sources, source, contexts.level_hash(window, end, 0))
            candidates.depths[source] = entries != 0
            prefetch_bucket(sources, source, contexts.gapped_hash(window, end))
            is_loading = True
    return is_loading


@inlined_kernel
def _entries_after(sources: Sources, source: int, context: int) -> int:
    return entries_of(sources.tables[source], bucket_for(sources, source, context), context)


@inlined_kernel
def add_successors(
    candidates: Candidates, sources: Sources, window: contexts.Window, response_len: int
) -> None:
    """Add what followed the probed contexts. Long ones go first, so they supply the hints."""
    end, depths = window.end, candidates.depths
    if sources.count > CORPUS and 0 < response_len <= contexts.START_LEN_MAX:
        context = contexts.start_hash(window, end, response_len)
        _read(candidates, sources, CORPUS, contexts.RESPONSE_START, context, response_len)
    for rank in range(contexts.LONG_KINDS + contexts.SHORT_LEVELS):
        for source in range(sources.count):
            if rank < contexts.LONG_KINDS:
                level, kind = depths[source] - 1 - rank, contexts.LONGEST + rank
                lowest = contexts.SHORT_LEVELS
            else:
                level = kind = contexts.LONG_KINDS + contexts.SHORT_LEVELS - 1 - rank
                lowest = 0
            if lowest <= level < depths[source]:
                context = contexts.level_hash(window, end, level)
                _read(candidates, sources, source, kind, context, contexts.level_len(level))
    is_new_token = candidates.longest_contexts[0] + candidates.longest_contexts[1] == 0
    for source in range(sources.count):
        situation = candidates.situation.sources[source]
        situation.context_len = magnitude(candidates.longest_contexts[source])
        context = contexts.gapped_hash(window, end)
        if depths[source] < contexts.SHORT_LEVELS and _entries_after(sources, source, context):
            _read(candidates, sources, source, contexts.GAPPED, context, 0)
        if is_new_token or (candidates.is_wide and candidates.count < candidates.count_max):
            context = contexts.AFTER_NEW_TOKEN_HASH
            _read(candidates, sources, source, contexts.AFTER_NEW_TOKEN, context, 0)


@kernel
def _read(
    candidates: Candidates, sources: Sources, source: int, kind: int, context: int, length: int
) -> None:
    """Add one context's successors as candidates, with their counts as evidence."""
    table = sources.tables[source]
    address = bucket_for(sources, source, context)
    bucket = struct_at(Bucket, address)
    entries, total, highest, latest = summarize(table, address, context)
    candidates.situation.sources[source].totals[kind] = magnitude(total)
    candidates.situation.sources[source].successors[kind] = magnitude(count_bits(entries))
    per_count = float32(1) / float32(total + 1)
    count_min = _AFTER_NEW_COUNT_MIN if kind == contexts.AFTER_NEW_TOKEN else 1
    if not candidates.is_wide:  # Scoring more successors takes time, and gains a chain nothing.
        usual_min = highest if candidates.longest_contexts[source] else (highest + 3) // 4
        count_min = max(count_min, usual_min)
    if entries and kind < contexts.GAPPED:
        candidates.longest_contexts[source] = max(candidates.longest_contexts[source], length)
    # Filter the entries as a vector, because a branch for each entry would often be mispredicted.
    keys = load_vector(address, ENTRIES)
    wanted = as_bits(entry_count(keys) > count_min - 1)
    if total > _RARE_CONTEXT_TOTAL and not candidates.is_wide:
        wanted &= as_bits(entry_count(keys) > 1) | entries_at(address, latest)
    for number in range(candidates.count):
        wanted |= as_bits(entry_tag(keys) == candidates.tags[number])
    entries &= wanted
    while entries:
        entry = lowest_bit(entries) & (ENTRIES - 1)
        entries &= entries - 1
        key, position = bucket.keys[entry], entry_position(table, bucket, entry)
        count = entry_count(key)
        number = find_candidate(candidates, entry_tag(key))
        if number == NO_CANDIDATE:
            if candidates.count == candidates.count_max:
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
