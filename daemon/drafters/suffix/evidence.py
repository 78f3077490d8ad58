"""What the scorer is told about a candidate. No field depends on a token's id.

Counts, lengths and distances are given as their `magnitude`, and what does not apply is 0.
"""

import ctypes
from typing import Annotated, Final

from ngramd.daemon.corpus.contexts import CONTEXTS
from ngramd.daemon.drafters.suffix.sources import SOURCES
from ngramd.shm.native.structs import Struct, struct


@struct
class SourceEvidence(Struct):
    counts: Annotated[list[float], CONTEXTS]  # How often the token followed each context.
    shares: Annotated[list[float], CONTEXTS]  # The same, as a part of all that followed it.
    # Of its last occurrence after the longest of those.
    match_len: float
    near_agreement: float
    age: float
    is_latest: float  # Of that context's successors.
    # Of the token in any context.
    frequency: float
    recency: float


@struct
class Evidence(Struct):
    sources: Annotated[list[SourceEvidence], SOURCES]
    match_lead: float  # 1 for the longest match of all, and less for shorter ones.
    is_from_response: float  # Rather than from the prompt.
    copy_len: float  # If it goes on with the current copy.
    # If it resumes the broken copy: where that broke, level with the edit, or further on.
    resumes_at_break: float
    resumes_aligned: float
    resumed_match_len: float
    resumed_nearness: float
    # How near to the break it lies, on either side.
    nearness_ahead: float
    nearness_behind: float


@struct
class SourceSituation(Struct):
    totals: Annotated[list[float], CONTEXTS]  # How often each context occurred,
    successors: Annotated[list[float], CONTEXTS]  # and with how many different tokens after it.
    match_len: float  # The longest.


@struct
class Situation(Struct):
    """What holds for all candidates alike."""

    sources: Annotated[list[SourceSituation], SOURCES]
    candidates: float
    response_len: float
    history_len: float
    has_corpus: float
    copy_len: float
    usual_copy_len: float
    broken_copy_len: float
    edit_nearness: float
    is_only_copying: float  # No table was read.


EVIDENCE_LEN: Final = ctypes.sizeof(Evidence) // ctypes.sizeof(ctypes.c_float)
SITUATION_LEN: Final = ctypes.sizeof(Situation) // ctypes.sizeof(ctypes.c_float)
