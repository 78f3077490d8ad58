"""Keep the candidates for a draft's next token, each with the evidence that the scorer reads.

The count tables are lossy, so an entry is only a hint. A candidate counts once its token has been
read from the history or the corpus.
"""

from typing import Annotated, Final

import numpy as np

from ngramd.daemon.corpus.index.contexts import Window, token_hash
from ngramd.daemon.corpus.index.table import bucket_address, summarize, token_tag
from ngramd.daemon.drafters.matching import VECTOR_LEN
from ngramd.daemon.drafters.suffix.cursor import Copy, set_copy
from ngramd.daemon.drafters.suffix.scorer import Evidence, Situation
from ngramd.daemon.drafters.suffix.sources import (
    CORPUS,
    HISTORY,
    SOURCES,
    Sources,
    age_of,
    compare_context,
    token_at,
)
from ngramd.shm.native.arithmetic import float32, lowest_bit, magnitude
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import address_of, clear_struct, prefetch
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.native.vectors import as_bits, load_vector

CANDIDATES_MAX: Final = 16
_NARROW_CANDIDATES_MAX: Final = 8
UNCHECKED: Final = -1
NO_CANDIDATE: Final = -1
_AGE_MAX: Final = 1 << 16  # The cap makes a large corpus look like the training data.


@struct
class Hint(Struct):
    """A table says that the token occurs at `position`, after a context of `length` tokens."""

    position: int
    length: int
    age: int  # Set by `check_hints`.


@struct
class Candidate(Struct):
    evidence: Evidence
    hints: Annotated[list[Hint], SOURCES]
    best: Copy  # The occurrence with the longest match.
    token: int  # UNCHECKED while only the token's tag, a short hash, is known.
    odds: float  # Set by `drafting.score_candidates`.


@struct
class Candidates(Struct):
    tags: Annotated[list[Int32], VECTOR_LEN]
    situation: Situation
    depths: Annotated[list[int], SOURCES]  # How many context levels match in each table.
    probing: int  # A bit for each source whose table may match a deeper level.
    longest_contexts: Annotated[list[int], SOURCES]  # The longest read so far, in tokens.
    is_wide: bool  # Unlikely candidates are wanted too.
    count_max: int
    count: int
    items: Annotated[list[Candidate], CANDIDATES_MAX]


@kernel
def clear_candidates(candidates: Candidates, is_wide: bool) -> None:
    candidates.is_wide = is_wide
    candidates.count_max = CANDIDATES_MAX if is_wide else _NARROW_CANDIDATES_MAX
    candidates.count = candidates.longest_contexts[0] = candidates.longest_contexts[1] = 0
    clear_struct(candidates.situation)


@kernel
def find_candidate(candidates: Candidates, tag: int) -> int:
    mask = as_bits(load_vector(address_of(candidates.tags), VECTOR_LEN) == tag)
    mask &= (1 << candidates.count) - 1
    return lowest_bit(mask) if mask else NO_CANDIDATE


@kernel
def add_candidate(candidates: Candidates, tag: int) -> int:
    """Add an unchecked candidate and return its number. The caller must ensure there is room."""
    number = candidates.count
    candidates.count += 1
    candidates.tags[np.uint64(number)] = tag
    candidate = candidate_at(candidates, number)
    clear_struct(candidate)
    candidate.token = UNCHECKED
    return number


@kernel
def candidate_at(candidates: Candidates, number: int) -> Candidate:
    return candidates.items[number & (CANDIDATES_MAX - 1)]


@kernel
def add_match(
    candidates: Candidates, token: int, source: int, position: int, matched: int
) -> Evidence:
    """Find or add the candidate for a token that was read at `position`. Return its evidence."""
    number = find_candidate(candidates, token_tag(token))
    if number == NO_CANDIDATE:
        number = add_candidate(candidates, token_tag(token))
        candidate_at(candidates, number).token = token
    candidate = candidate_at(candidates, number)
    _note_occurrence(candidate, source, position, matched)
    return candidate.evidence


@kernel
def _note_occurrence(candidate: Candidate, source: int, position: int, matched: int) -> None:
    if matched > candidate.best.length or candidate.best.position == 0:
        set_copy(candidate.best, source, position, matched)


@kernel
def blend_in(candidates: Candidates, token: int, probability: float, total_odds: float) -> float:
    """Give a scored candidate the probability that the edit model has for it. Return the new total.

    The scorer knows nothing of edits, so it can only raise that probability, and only halfway.
    """
    candidate = candidate_at(candidates, find_candidate(candidates, token_tag(token)))
    if candidate.token != token:  # Another token has the same tag.
        return total_odds
    probability = max(probability, (probability + candidate.odds / total_odds) / float32(2))
    other_odds = max(total_odds - candidate.odds, float32(1))
    candidate.odds = other_odds * probability / (float32(1) - probability)
    return other_odds + candidate.odds


@kernel
def likeliest(candidates: Candidates) -> int:
    """Return the number of the scored candidate with the highest odds."""
    best, best_odds = NO_CANDIDATE, float32(0)
    for number in range(candidates.count):
        odds = candidate_at(candidates, number).odds
        best, best_odds = number if odds > best_odds else best, max(odds, best_odds)
    return best


@kernel
def hinting_sources(candidate: Candidate) -> int:
    """Return a bit for each source that has a hint. The other sources' evidence is all zero."""
    hints = candidate.hints
    return (hints[HISTORY].position != 0) << HISTORY | (hints[CORPUS].position != 0) << CORPUS


@inlined_kernel
def check_hints(candidates: Candidates, sources: Sources, window: Window) -> None:
    """Check each hint against its source, and clear the evidence of those that are wrong."""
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
                clear_struct(evidence)
                candidate.hints[source].position = 0
        prefetch(bucket_address(sources.tables[HISTORY], token_hash(candidate.token)))


@inlined_kernel
def describe_tokens(
    candidates: Candidates, sources: Sources, broken: Copy, prompt_len: int
) -> None:
    """Add to each candidate's evidence how common its token is, and where it occurs."""
    broken_age = age_of(sources, broken.source, broken.position) if broken.position else 0
    for number in range(candidates.count):
        candidate = candidate_at(candidates, number)
        evidence = candidate.evidence
        evidence.is_from_response = candidate.hints[HISTORY].position >= max(prompt_len, 1)
        if broken.position and candidate.hints[broken.source].position:
            distance = broken_age - candidate.hints[broken.source].age
            nearness = max(float32(0), float32(3) - magnitude(abs(distance)))
            evidence.nearness_ahead = nearness if distance >= 0 else float32(0)
            evidence.nearness_behind = nearness if distance < 0 else float32(0)
        table, context = sources.tables[HISTORY], token_hash(candidate.token)
        _, total, _, latest = summarize(table, bucket_address(table, context), context)
        recency = float32(2) - magnitude(table.position_limit - latest) / float32(2)
        evidence.frequency = magnitude(total)
        evidence.recency = max(float32(0), recency) if total else float32(0)


@inlined_kernel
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
    _note_occurrence(candidate, source, hint.position, matched)
    evidence = candidate.evidence.sources[source]
    evidence.match_len = magnitude(matched)
    evidence.near_agreement = magnitude(near)
    hint.age = age_of(sources, source, hint.position)
    evidence.age = magnitude(min(hint.age, _AGE_MAX)) / float32(4)
    return True
