"""Candidates that go on with the current copy, or resume the broken one."""

from typing import Final

from ngramd.daemon.corpus.contexts import Window
from ngramd.daemon.drafters.suffix.candidates import Candidates, candidate_for, note_occurrence
from ngramd.daemon.drafters.suffix.sources import (
    Sources,
    compare_context,
    find_token,
    position_after,
    token_at,
)
from ngramd.daemon.drafters.suffix.trail import Trail
from ngramd.shm.native.arithmetic import lowest_bit, magnitude
from ngramd.shm.native.compiler import kernel

_SKIPPED_LEN_MAX: Final = 48  # How far past a break the copy is looked for.
_SHORT_EDIT_LEN: Final = 4  # Only so long is a resumption with no matching token worth a guess.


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
