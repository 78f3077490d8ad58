"""Read each hinted token from its source, and complete the candidates' evidence."""

import ctypes
from typing import Final

from ngramd.daemon.corpus.contexts import Window, token_hash
from ngramd.daemon.corpus.table import bucket_address, summarize, token_tag
from ngramd.daemon.drafters.suffix.candidates import (
    UNCHECKED,
    Candidate,
    Candidates,
    candidate_at,
    note_occurrence,
)
from ngramd.daemon.drafters.suffix.evidence import SourceEvidence
from ngramd.daemon.drafters.suffix.sources import HISTORY, Sources, compare_context, token_at
from ngramd.daemon.drafters.suffix.trail import Copy
from ngramd.shm.native.arithmetic import float32, magnitude
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, clear, prefetch

_AGE_MAX: Final = 1 << 16  # So that a large corpus looks like those of the fit.
_SOURCE_EVIDENCE_BYTES: Final = ctypes.sizeof(SourceEvidence)


@kernel
def check_hints(candidates: Candidates, sources: Sources, window: Window) -> None:
    """A wrong hint loses its evidence. A candidate with no right one stays UNCHECKED."""
    for number in range(candidates.count):
        candidate = candidate_at(candidates, number)
        for source in range(sources.count):
            if candidate.hints[source].position == 0:
                continue
            evidence = candidate.evidence.sources[source]
            if _check_hint(candidate, candidates.tags[number], sources, source, window):
                situation = candidates.situation.sources[source]
                situation.match_len = max(situation.match_len, evidence.match_len)
            else:
                clear(address_of(evidence), _SOURCE_EVIDENCE_BYTES)
                candidate.hints[source].position = 0
        prefetch(bucket_address(sources.tables[sources.count - 1], token_hash(candidate.token)))


@kernel
def describe_tokens(
    candidates: Candidates, sources: Sources, broken: Copy, prompt_len: int
) -> None:
    """Add how common each candidate is, and where it lies."""
    for number in range(candidates.count):
        candidate = candidate_at(candidates, number)
        evidence = candidate.evidence
        evidence.is_from_response = candidate.hints[HISTORY].position >= max(prompt_len, 1)
        if broken.position and candidate.hints[broken.source].position:
            distance = candidate.hints[broken.source].position - broken.position
            nearness = max(float32(0), float32(3) - magnitude(abs(distance)))
            evidence.nearness_ahead = nearness if distance >= 0 else float32(0)
            evidence.nearness_behind = nearness if distance < 0 else float32(0)
        context = token_hash(candidate.token)
        for source in range(sources.count):
            table = sources.tables[source]
            _, total, _, latest = summarize(table, bucket_address(table, context), context)
            recency = max(
                float32(0), float32(2) - magnitude(table.position_limit - latest) / float32(2)
            )
            evidence.sources[source].frequency = magnitude(total)
            evidence.sources[source].recency = recency if total else float32(0)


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
    evidence.age = magnitude(
        min(sources.tables[source].position_limit - hint.position, _AGE_MAX)
    ) / float32(4)
    return True
