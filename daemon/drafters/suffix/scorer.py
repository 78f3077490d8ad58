"""Score tokens with two networks of one hidden layer. `scripts/scorer/fit.py` fits them.

One scores candidates from their `Evidence` and the `Situation`. A far smaller one scores a copy
that continues with no look-up. No input depends on a token's id. Counts, lengths and distances are
given as their `magnitude`, and an input that does not apply is 0. The inputs' field names are the
keys of the weights' JSON files.
"""

import ctypes
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Final

import numpy as np

from ngramd.daemon.corpus.index.contexts import CONTEXT_NAMES, CONTEXTS
from ngramd.daemon.drafters.suffix.sources import SOURCE_NAMES, SOURCES
from ngramd.shm.native.arithmetic import exponential, lowest_bit
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import address_of
from ngramd.shm.native.structs import WORD_BYTES, Struct, struct
from ngramd.shm.native.vectors import add_product, rectified_dot


@struct
class SourceEvidence(Struct):
    counts: Annotated[list[float], CONTEXTS]  # How often the token followed each context.
    shares: Annotated[list[float], CONTEXTS]  # Each count over its context's total.
    # The rest describe the token's last occurrence after the longest of those contexts.
    match_len: float
    near_agreement: float
    age: float
    is_latest: float  # No other token has followed that context since.


@struct
class Evidence(Struct):
    sources: Annotated[list[SourceEvidence], SOURCES]
    frequency: float  # This and `recency` are the token's in the history, after any context.
    recency: float
    match_lead: float  # 1 for the longest match of all, and less for shorter ones.
    is_from_response: float  # The token occurs in the response, rather than in the prompt.
    copy_len: float  # The current copy's length, if the token continues it.
    # The token may resume the broken copy: at the break, aligned with the edit, or further on.
    resumes_at_break: float
    resumes_aligned: float
    resumed_match_len: float
    resumed_nearness: float
    nearness_ahead: float  # These two say how near to the break the token occurs, on either side.
    nearness_behind: float


@struct
class SourceSituation(Struct):
    totals: Annotated[list[float], CONTEXTS]  # How often each context occurred.
    successors: Annotated[list[float], CONTEXTS]  # How many distinct tokens followed each.
    context_len: float  # The longest context that the table has.
    match_len: float  # The longest match of any candidate.


@struct
class Situation(Struct):
    """These inputs are the same for all candidates."""

    sources: Annotated[list[SourceSituation], SOURCES]
    candidates: float
    response_len: float
    history_len: float
    has_corpus: float
    copy_len: float
    usual_copy_len: float
    broken_copy_len: float
    edit_nearness: float


@struct
class Copying(Struct):
    copy_len: float
    usual_copy_len: float
    is_from_corpus: float
    response_len: float
    last_confidence: float  # The confidence of the draft's previous token, if it has one.


EVIDENCE_LEN: Final = ctypes.sizeof(Evidence) // WORD_BYTES
SITUATION_LEN: Final = ctypes.sizeof(Situation) // WORD_BYTES
COPYING_LEN: Final = ctypes.sizeof(Copying) // WORD_BYTES
HIDDEN_LEN: Final = 32
COPYING_HIDDEN_LEN: Final = 16
# Trees have their own weights, because they score more candidates and follow unlikely ones.
WEIGHTS_PATHS: Final = [Path(__file__).with_name(f"{kind}weights.json") for kind in ("", "tree_")]

_SOURCE_BYTES: Final = ctypes.sizeof(SourceEvidence)
_SOURCE_LEN: Final = _SOURCE_BYTES // WORD_BYTES
_REST_LEN: Final = EVIDENCE_LEN - SOURCES * _SOURCE_LEN


@struct
class Scorer(Struct):
    """This holds both networks. A weight matrix has a row for each input."""

    evidence_weights: Annotated[list[float], EVIDENCE_LEN * HIDDEN_LEN]
    situation_weights: Annotated[list[float], SITUATION_LEN * HIDDEN_LEN]
    hidden_bias: Annotated[list[float], HIDDEN_LEN]
    output_weights: Annotated[list[float], HIDDEN_LEN]
    copying_weights: Annotated[list[float], COPYING_LEN * COPYING_HIDDEN_LEN]
    copying_bias: Annotated[list[float], COPYING_HIDDEN_LEN]
    copying_output_weights: Annotated[list[float], COPYING_HIDDEN_LEN]
    # Scratch.
    situation_sums: Annotated[list[float], HIDDEN_LEN]
    sums: Annotated[list[float], HIDDEN_LEN]


def name_inputs(layout: Any, prefix: str = "") -> Iterator[str]:
    """Yield the names of a struct's floats in order, such as `corpus.counts.gapped`."""
    for name, kind in layout._fields_:
        if name == "sources":
            for source in SOURCE_NAMES:
                yield from name_inputs(kind._type_, f"{source}.")
        elif issubclass(kind, ctypes.Array):
            yield from (f"{prefix}{name}.{context}" for context in CONTEXT_NAMES)
        else:
            yield prefix + name


def read_weights(for_trees: bool) -> dict[str, Any]:
    """Read the shipped weights, in which each input has a row under its name."""
    return dict(json.loads(WEIGHTS_PATHS[for_trees].read_text()))


def load_weights(scorer: Scorer, weights: dict[str, Any]) -> None:
    for part, layout in (("evidence", Evidence), ("situation", Situation), ("copying", Copying)):
        rows = [weights[part][name] for name in name_inputs(layout)]
        getattr(scorer, f"{part}_weights")[:] = np.ravel(rows).tolist()
    for name in ("hidden_bias", "output_weights", "copying_bias", "copying_output_weights"):
        getattr(scorer, name)[:] = weights[name]


@inlined_kernel
def set_situation(scorer: Scorer, situation: Situation) -> None:
    weights, bias = address_of(scorer.situation_weights), address_of(scorer.hidden_bias)
    sums = address_of(scorer.situation_sums)
    add_product(sums, bias, address_of(situation), weights, SITUATION_LEN, HIDDEN_LEN)


@inlined_kernel
def candidate_odds(scorer: Scorer, evidence: Evidence, sources: int) -> float:
    """Return a candidate's odds against "none". `sources` has a bit for each with evidence."""
    inputs, weights = address_of(evidence), address_of(scorer.evidence_weights)
    sums, start = address_of(scorer.sums), address_of(scorer.situation_sums)
    rest = SOURCES * _SOURCE_BYTES
    add_product(sums, start, inputs + rest, weights + rest * HIDDEN_LEN, _REST_LEN, HIDDEN_LEN)
    while sources:
        own, sources = lowest_bit(sources) * _SOURCE_BYTES, sources & (sources - 1)
        add_product(sums, sums, inputs + own, weights + own * HIDDEN_LEN, _SOURCE_LEN, HIDDEN_LEN)
    return exponential(rectified_dot(sums, address_of(scorer.output_weights), HIDDEN_LEN))


@kernel
def copy_odds(scorer: Scorer, copying: Copying) -> float:
    """Return the odds that the copy's next token is right."""
    weights, bias = address_of(scorer.copying_weights), address_of(scorer.copying_bias)
    sums, outputs = address_of(scorer.sums), address_of(scorer.copying_output_weights)
    add_product(sums, bias, address_of(copying), weights, COPYING_LEN, COPYING_HIDDEN_LEN)
    return exponential(rectified_dot(sums, outputs, COPYING_HIDDEN_LEN))
