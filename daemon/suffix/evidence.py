"""What the scorer is told about a candidate. No field depends on a token's id.

Counts, lengths and distances are given as their `magnitude`, and what does not apply is 0.
"""

import ctypes
from typing import Annotated, Final

from ngramd.daemon.suffix.sources import SOURCES
from ngramd.daemon.suffix.window import LEVELS
from ngramd.shm.structs import Struct, struct


@struct
class SourceEvidence(Struct):
    counts: Annotated[list[float], LEVELS]  # How often the token followed each level's context.
    shares: Annotated[list[float], LEVELS]  # The same, as a part of all that followed it.
    # Of the token's best occurrence.
    match_len: float
    near_agreement: float
    age: float
    is_latest: float  # Of the longest context's successors.


@struct
class Evidence(Struct):
    sources: Annotated[list[SourceEvidence], SOURCES]
    start_count: float  # After responses that began as this one has.
    start_share: float
    match_lead: float  # 1 for the longest match of all, and less for shorter ones.
    is_from_response: float  # Rather than from the prompt.
    copy_len: float  # If it goes on with the current copy.
    # If it resumes the broken copy: where that broke, level with the edit, or further on.
    resumes_at_break: float
    resumes_aligned: float
    resumed_match_len: float
    resumed_nearness: float


@struct
class Situation(Struct):
    """What holds for all candidates alike."""

    totals: Annotated[list[float], SOURCES * LEVELS]
    match_lens: Annotated[list[float], SOURCES]  # The longest.
    start_total: float
    candidates: float
    response_len: float
    history_len: float
    has_corpus: float
    copy_len: float
    broken_copy_len: float
    edit_nearness: float
    is_only_copying: float  # No table was read.


EVIDENCE_LEN: Final = ctypes.sizeof(Evidence) // ctypes.sizeof(ctypes.c_float)
SITUATION_LEN: Final = ctypes.sizeof(Situation) // ctypes.sizeof(ctypes.c_float)
