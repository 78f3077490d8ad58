"""The tokens that might come next, each with its evidence."""

import ctypes
from typing import Annotated, Final

import numpy as np

from ngramd.daemon.corpus.table import token_tag
from ngramd.daemon.drafters.matching import VECTOR_LEN
from ngramd.daemon.drafters.suffix.evidence import Evidence, Situation
from ngramd.daemon.drafters.suffix.sources import SOURCES
from ngramd.daemon.drafters.suffix.trail import Copy, set_copy
from ngramd.shm.native.arithmetic import lowest_bit
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, clear
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.native.vectors import as_bits, load_vector

CANDIDATES_MAX: Final = 8
UNCHECKED: Final = -1
NO_CANDIDATE: Final = -1


@struct
class Hint(Struct):
    """Where a table says that the token followed a context of `length` tokens."""

    position: int
    length: int


@struct
class Candidate(Struct):
    evidence: Evidence
    hints: Annotated[list[Hint], SOURCES]
    best: Copy  # The occurrence with the longest match.
    token: int  # Or UNCHECKED, while only its tag is known.


@struct
class Candidates(Struct):
    tags: Annotated[list[Int32], VECTOR_LEN]
    situation: Situation
    longest_contexts: Annotated[list[int], SOURCES]  # That each table has seen, in tokens.
    count: int
    items: Annotated[list[Candidate], CANDIDATES_MAX]


_CANDIDATE_BYTES: Final = ctypes.sizeof(Candidate)
_SITUATION_BYTES: Final = ctypes.sizeof(Situation)


@kernel
def clear_candidates(candidates: Candidates) -> None:
    candidates.count = candidates.longest_contexts[0] = candidates.longest_contexts[1] = 0
    clear(address_of(candidates.situation), _SITUATION_BYTES)


@kernel
def find_candidate(candidates: Candidates, tag: int) -> int:
    mask = as_bits(load_vector(address_of(candidates.tags), VECTOR_LEN) == tag)
    mask &= (1 << candidates.count) - 1
    return lowest_bit(mask) if mask else NO_CANDIDATE


@kernel
def add_candidate(candidates: Candidates, tag: int) -> int:
    """There must be room."""
    number = candidates.count
    candidates.count += 1
    candidates.tags[np.uint64(number)] = tag
    candidate = candidate_at(candidates, number)
    clear(address_of(candidate), _CANDIDATE_BYTES)
    candidate.token = UNCHECKED
    return number


@kernel
def candidate_at(candidates: Candidates, number: int) -> Candidate:
    return candidates.items[number & (CANDIDATES_MAX - 1)]


@kernel
def candidate_for(candidates: Candidates, token: int) -> Candidate:
    """Find or add a token that was read from its source."""
    number = find_candidate(candidates, token_tag(token))
    if number == NO_CANDIDATE:
        number = add_candidate(candidates, token_tag(token))
        candidate_at(candidates, number).token = token
    return candidate_at(candidates, number)


@kernel
def note_occurrence(candidate: Candidate, source: int, position: int, matched: int) -> None:
    if matched > candidate.best.length or candidate.best.position == 0:
        set_copy(candidate.best, source, position, matched)
