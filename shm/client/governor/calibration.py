"""Correct a drafter's confidences by how often its tokens are right on the current traffic."""

from typing import Annotated, Final

from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.structs import Float64, Struct, struct
from ngramd.shm.wire.records import CONFIDENCE_BITS, CONFIDENCE_SCALE

_BIN_BITS: Final = 4
_PRIOR_GUESSES: Final = 24  # The drafter's own confidence weighs as much as this many outcomes.
_REMEMBERED_GUESSES: Final = 512


@struct
class Bin(Struct):
    guesses: int
    correction: Float64


@struct
class Calibration(Struct):
    bins: Annotated[list[Bin], 1 << _BIN_BITS]


@kernel
def calibrated(calibration: Calibration, confidence: int) -> float:
    """Return the corrected probability for a drafter's `confidence`, out of CONFIDENCE_SCALE."""
    probability = confidence / CONFIDENCE_SCALE + _bin_of(calibration, confidence).correction
    return min(max(probability, 1 / CONFIDENCE_SCALE), 1.0)


@kernel
def learn_outcome(calibration: Calibration, confidence: int, was_right: bool) -> None:
    alike = _bin_of(calibration, confidence)
    alike.guesses = min(alike.guesses + 1, _REMEMBERED_GUESSES)
    error = was_right - confidence / CONFIDENCE_SCALE - alike.correction
    alike.correction += error / (alike.guesses + _PRIOR_GUESSES)


@kernel
def _bin_of(calibration: Calibration, confidence: int) -> Bin:
    return calibration.bins[(confidence & CONFIDENCE_SCALE) >> CONFIDENCE_BITS - _BIN_BITS]
