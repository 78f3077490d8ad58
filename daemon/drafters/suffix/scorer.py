"""Score candidates with a network of one hidden layer. `scripts/scorer/fit.py` fits it.

Its inputs are the fields of `Evidence` and `Situation`, and none depends on a token's id. Counts,
lengths and distances are given as their `magnitude`, and what does not apply is 0.
"""

import ctypes
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Final

import numpy as np

from ngramd.daemon.corpus.contexts import CONTEXT_NAMES, CONTEXTS
from ngramd.daemon.drafters.suffix.sources import SOURCE_NAMES, SOURCES
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.matrices import add_product, rectified_dot
from ngramd.shm.native.memory import address_of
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


WEIGHTS_PATH: Final = Path(__file__).with_name("weights.json")
HIDDEN_LEN: Final = 32


@struct
class Scorer(Struct):
    # A row for each input.
    evidence_weights: Annotated[list[float], EVIDENCE_LEN * HIDDEN_LEN]
    situation_weights: Annotated[list[float], SITUATION_LEN * HIDDEN_LEN]
    hidden_bias: Annotated[list[float], HIDDEN_LEN]
    output_weights: Annotated[list[float], HIDDEN_LEN]
    # Scratch.
    situation_sums: Annotated[list[float], HIDDEN_LEN]
    sums: Annotated[list[float], HIDDEN_LEN]


def name_inputs(layout: Any, prefix: str = "") -> Iterator[str]:
    """The names of a struct's floats in their order, such as `corpus.counts.gapped`."""
    for name, kind in layout._fields_:
        if name == "sources":
            for source in SOURCE_NAMES:
                yield from name_inputs(kind._type_, f"{source}.")
        elif issubclass(kind, ctypes.Array):
            yield from (f"{prefix}{name}.{context}" for context in CONTEXT_NAMES)
        else:
            yield prefix + name


def read_weights() -> dict[str, Any]:
    """The fitted ones. Each input has a row under its name."""
    return dict(json.loads(WEIGHTS_PATH.read_text()))


def load_weights(scorer: Scorer, weights: dict[str, Any]) -> None:
    for part, layout in (("evidence", Evidence), ("situation", Situation)):
        rows = [weights[part][name] for name in name_inputs(layout)]
        getattr(scorer, f"{part}_weights")[:] = np.ravel(rows).tolist()
    scorer.hidden_bias[:] = weights["hidden_bias"]
    scorer.output_weights[:] = weights["output_weights"]


@kernel
def set_situation(scorer: Scorer, situation: Situation) -> None:
    weights, bias = address_of(scorer.situation_weights), address_of(scorer.hidden_bias)
    sums = address_of(scorer.situation_sums)
    add_product(sums, bias, address_of(situation), weights, SITUATION_LEN, HIDDEN_LEN)


@kernel
def score(scorer: Scorer, evidence: Evidence) -> float:
    """The logarithm of the candidate's odds against the next token being no candidate."""
    weights, start = address_of(scorer.evidence_weights), address_of(scorer.situation_sums)
    sums = address_of(scorer.sums)
    add_product(sums, start, address_of(evidence), weights, EVIDENCE_LEN, HIDDEN_LEN)
    log_odds: float = rectified_dot(sums, address_of(scorer.output_weights), HIDDEN_LEN)
    return log_odds
