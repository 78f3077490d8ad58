"""Score candidates with a network of one hidden layer. `scripts/scorer/fit.py` fits it."""

import json
from pathlib import Path
from typing import Annotated, Any, Final

import numpy as np

from ngramd.daemon.drafters.suffix.evidence import EVIDENCE_LEN, SITUATION_LEN, Evidence, Situation
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.matrices import add_product, rectified_dot
from ngramd.shm.native.memory import address_of
from ngramd.shm.native.structs import Struct, struct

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


def load_weights(scorer: Scorer, weights: dict[str, Any] | None = None) -> None:
    """The fitted ones, unless others are given."""
    for name, values in (weights or json.loads(WEIGHTS_PATH.read_text())).items():
        getattr(scorer, name)[:] = np.ravel(values).tolist()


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
