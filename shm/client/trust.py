"""Learn whether to believe our token or the draft head's, where the two first differ.

The engine reveals the right token at that position whichever side was verified, so every such
difference teaches. The log odds that we are right, given that one side is, are taken to be linear
in the log odds of the two confidences. A Kalman filter follows the three weights.
"""

import math
from typing import Annotated, Final

import numpy as np

from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.structs import Float64, Int32, Struct, struct

_BIAS, _OURS, _HEADS = range(3)
_DIMS: Final = 3
_FIRST_WEIGHTS: Final = np.array([-1.0, 0.8, -0.8])
_FIRST_VARIANCES: Final = np.array([0.5, 0.2, 0.2]) ** 2
_DRIFT: Final = 1e-3  # Each difference adds this share of the first variances.
_HEAD_WEIGHT_MAX: Final = -0.05  # A surer head must never be easier to overrule.
_CONFIDENCE_MIN: Final = 0.005
_FIRST_RATE: Final = 0.7
_REMEMBERED_TOKENS: Final = 256
# A wrong choice costs at most a step, however long the right side's draft was. So a gain counts
# with less than its size.
_GAIN_EXPONENT: Final = 0.5
_MARGIN: Final = 0.2  # In log odds. A close call goes to the head, which the engine had before.


@struct
class Difference(Struct):
    """This is where a request's latest draft first differs from the head's."""

    is_known: bool
    position: Int32  # It is the head's length if they never differ.
    head_token: Int32
    our_token: Int32  # It is -1 if our draft had ended.
    our_confidence: float
    head_confidence: float


@struct
class Trust(Struct):
    weights: Annotated[list[Float64], _DIMS]
    covariances: Annotated[list[Float64], _DIMS * _DIMS]
    head_rates: Annotated[list[float], DRAFT_LEN_MAX]  # By position, if all before it were right.


@kernel
def begin_trust(trust: Trust) -> None:
    for term in range(_DIMS):
        trust.weights[term] = _FIRST_WEIGHTS[term]
        trust.covariances[term * _DIMS + term] = _FIRST_VARIANCES[term]
    for position in range(DRAFT_LEN_MAX):
        trust.head_rates[position] = _FIRST_RATE


@kernel
def head_gain(trust: Trust, position: int, head_len: int) -> float:
    """Return how many of the head's tokens to expect from `position` on, if that one is right."""
    gain = 1.0
    for later in range(head_len - 1, position, -1):
        gain = 1 + trust.head_rates[later] * gain
    return gain


@kernel
def find_threshold(trust: Trust, our_confidence: float, gain_ratio: float) -> float:
    """Return the head's confidence under which our token is the better choice.

    `gain_ratio` is our expected gain if our token is right, over the head's if the head's is.
    """
    odds = trust.weights[_BIAS] + trust.weights[_OURS] * _log_odds(our_confidence)
    odds += _GAIN_EXPONENT * math.log(gain_ratio) - _MARGIN
    return 1 / (1 + math.exp(odds / min(trust.weights[_HEADS], _HEAD_WEIGHT_MAX)))


@kernel
def learn_difference(trust: Trust, difference: Difference, was_ours: bool) -> None:
    """Learn from a difference at which one of the two sides was right."""
    features = 1.0, _log_odds(difference.our_confidence), _log_odds(difference.head_confidence)
    spreads = _spread(trust, 0, features), _spread(trust, 1, features), _spread(trust, 2, features)
    odds = variance = 0.0
    for term in range(_DIMS):
        odds += trust.weights[term] * features[term]
        variance += spreads[term] * features[term]
    expected = 1 / (1 + math.exp(-odds))
    information = expected * (1 - expected)
    damping = 1 / (1 + information * variance)
    for term in range(_DIMS):
        trust.weights[term] += damping * spreads[term] * (was_ours - expected)
        for other in range(_DIMS):
            shrinkage = damping * information * spreads[term] * spreads[other]
            trust.covariances[term * _DIMS + other] -= shrinkage
        if trust.covariances[term * _DIMS + term] < _FIRST_VARIANCES[term]:
            trust.covariances[term * _DIMS + term] += _DRIFT * _FIRST_VARIANCES[term]


@kernel
def learn_head_token(trust: Trust, position: int, was_right: bool) -> None:
    trust.head_rates[position] += (was_right - trust.head_rates[position]) / _REMEMBERED_TOKENS


@kernel
def _spread(trust: Trust, term: int, features: tuple[float, float, float]) -> float:
    spread = 0.0
    for other in range(_DIMS):
        spread += trust.covariances[term * _DIMS + other] * features[other]
    return spread


@kernel
def _log_odds(confidence: float) -> float:
    if math.isnan(confidence):  # A head's logits can overflow.
        return 0.0
    confidence = min(max(confidence, _CONFIDENCE_MIN), 1 - _CONFIDENCE_MIN)
    return math.log(confidence / (1 - confidence))
