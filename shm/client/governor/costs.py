"""Learn what drafts cost an engine, from how long its steps take.

For B requests and n drafted tokens, a step is taken to last

    level * B ** growth * (1 + per_token * (n / (B + 32) - usual) + per_step * (n > 0))

The drafts' part is a share of the step, so it holds while the host's speed or the contexts' length
moves the level. Each range of batch sizes has a Kalman filter on the logarithm of this. `usual`
follows the recent drafts, which keeps that logarithm close to linear in `per_token`.
"""

import math
from typing import Annotated, Final

import numpy as np

from ngramd.shm.limits import REQUESTS_MAX
from ngramd.shm.native.arithmetic import highest_bit
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.structs import Float64, Struct, struct

_DIMS: Final = 4  # The filter's state has one dimension for each unknown in the formula.
_LEVEL, _GROWTH, _PER_TOKEN, _PER_STEP = range(_DIMS)
_PRIOR_MEANS: Final = np.array([0.0, 0.3, 0.4, 0.02])
_PRIOR_VARIANCES: Final = np.array([1.0, 0.3, 0.8, 0.15]) ** 2
# What a step adds to each variance, as a share of the noise's.
_DRIFTS: Final = np.array([2e-2, 1e-4, 2e-3, 1e-4])
_FIRST_NOISE: Final = 0.1**2
_NOISE_MIN: Final = 0.01**2
_NOISE_STEPS: Final = 32
_USUAL_STEPS: Final = 16
_SLOWDOWN_MIN: Final = 0.05
_SMALL_BATCH_DEVIATION: Final = 3.0
_INHERITED_MAX: Final = 2.0
_ROWS_PER_TOKEN_MAX: Final = 1.5
_OUTLIER_SQUARE: Final = 3.0**2
# A step's fixed part costs about as much as this many rows, so `per_token` is alike in all ranges.
_FIXED_ROWS: Final = 32
_RANGES: Final = REQUESTS_MAX.bit_length()


@struct
class Estimate(Struct):
    noise: Float64  # The variance of a step's log time. 0 until this range is first met.
    samples: int
    first_batch: int
    drafting_steps: int  # How many of the latest samples in a row had drafts.
    usual: Float64
    outlier: Float64  # The last step's error if it was an outlier, or else 0.
    means: Annotated[list[Float64], _DIMS]
    covariances: Annotated[list[Float64], _DIMS * _DIMS]


@struct
class Costs(Struct):
    last_range: int
    slopes: Annotated[list[Float64], _DIMS]  # Scratch: the log time's derivative by each term.
    spreads: Annotated[list[Float64], _DIMS]  # Scratch: see `_spread`.
    estimates: Annotated[list[Estimate], _RANGES]


@kernel
def estimate_for(costs: Costs, batch: int) -> Estimate:
    """Return the estimate for a batch size's range. A new range starts from the last one used."""
    number = highest_bit(batch + 3) - 2  # The ranges are 1 to 4, 5 to 12, 13 to 28, and so on.
    estimate, last = costs.estimates[number], costs.estimates[costs.last_range]
    if estimate.noise == 0:
        for term in range(_DIMS):
            estimate.means[term] = _PRIOR_MEANS[term]
            estimate.covariances[term * _DIMS + term] = _PRIOR_VARIANCES[term]
        # In a small batch a token can cost a far larger share, if the engine has no fixed part.
        deviation = _SMALL_BATCH_DEVIATION / batch
        estimate.covariances[_PER_TOKEN * _DIMS + _PER_TOKEN] += deviation**2
        for term in range(_PER_TOKEN, _DIMS if last.samples else 0):
            plain = max(1 - last.means[_PER_TOKEN] * last.usual, _SLOWDOWN_MIN)
            estimate.means[term] = min(last.means[term] / plain, _INHERITED_MAX)
        estimate.noise, estimate.first_batch = last.noise or _FIRST_NOISE, batch
    costs.last_range = number
    return estimate


@kernel
def token_cost(estimate: Estimate, batch: int, deviations: float) -> float:
    """Return a drafted token's cost as a share of a usual step, `deviations` off the mean."""
    return _perturbed(estimate, _PER_TOKEN, deviations) / (batch + _FIXED_ROWS)


@kernel
def step_cost(estimate: Estimate, deviations: float) -> float:
    """Return the cost of having any draft in a step, in the same way as `token_cost`."""
    return _perturbed(estimate, _PER_STEP, deviations)


@kernel
def widen_step_cost(estimate: Estimate) -> None:
    """Raise the variance of a long untested step cost, so that the next draft can move it far."""
    estimate.covariances[_PER_STEP * _DIMS + _PER_STEP] += (estimate.means[_PER_STEP] / 2) ** 2


@kernel
def slowdown(estimate: Estimate, batch: int, drafted: float, drafting: float) -> float:
    """Return a step's time over a usual one's. `drafting` is the probability of any draft."""
    unusual = drafted / (batch + _FIXED_ROWS) - estimate.usual
    extra = estimate.means[_PER_TOKEN] * unusual + estimate.means[_PER_STEP] * drafting
    return max(1 + extra, _SLOWDOWN_MIN)


@kernel
def usual_step_ns(estimate: Estimate, batch: int) -> float:
    """Return the time of a usual step. The estimate must have at least one sample."""
    growth = math.pow(batch / estimate.first_batch, estimate.means[_GROWTH])
    return math.exp(estimate.means[_LEVEL]) * growth


@kernel
def learn_cost(costs: Costs, batch: int, drafted: int, elapsed_ns: int) -> None:
    """Update the Kalman filter with one step's time."""
    estimate, slopes = estimate_for(costs, batch), costs.slopes
    means, covariances = estimate.means, estimate.covariances
    tokens, has_drafts = drafted / (batch + _FIXED_ROWS), min(drafted, 1)
    _move_usual(estimate, (tokens - estimate.usual) / min(estimate.samples + 1, _USUAL_STEPS))
    slower = slowdown(estimate, batch, drafted, has_drafts)
    slopes[_LEVEL], slopes[_GROWTH] = 1, math.log(batch / estimate.first_batch)
    slopes[_PER_TOKEN], slopes[_PER_STEP] = (tokens - estimate.usual) / slower, has_drafts / slower
    level = math.log(max(elapsed_ns, 1) / slower) - means[_GROWTH] * slopes[_GROWTH]
    if estimate.samples == 0:
        means[_LEVEL] = level
    estimate.samples += 1
    error, variance = level - means[_LEVEL], _spread(costs, estimate)
    surprise = error * error / variance
    is_outlier, former = surprise > _OUTLIER_SQUARE, estimate.outlier
    estimate.outlier = error * is_outlier
    if is_outlier and former <= 0 < error:  # A lone slow step is taken to be a pause.
        estimate.noise *= 1 + 1 / _NOISE_STEPS
        return
    if is_outlier:  # The host's speed has changed, or this cost was never seen before.
        if estimate.drafting_steps == _USUAL_STEPS and not has_drafts:
            covariances[_PER_STEP * _DIMS + _PER_STEP] += error * error
        covariances[_LEVEL] += error * error
        variance = _spread(costs, estimate)
    estimate.drafting_steps = min(estimate.drafting_steps + 1, _USUAL_STEPS) * has_drafts
    estimate.noise *= 1 + (min(surprise, _OUTLIER_SQUARE) - 1) / _NOISE_STEPS
    estimate.noise = max(estimate.noise, _NOISE_MIN)
    for term in range(_DIMS):
        gain = costs.spreads[term] / variance
        means[term] += gain * error
        for other in range(_DIMS):
            covariances[term * _DIMS + other] -= gain * costs.spreads[other]
        if covariances[term * _DIMS + term] < _PRIOR_VARIANCES[term]:
            covariances[term * _DIMS + term] += _DRIFTS[term] * estimate.noise
    _confine(estimate, _PER_STEP, math.inf)
    # A token costs at worst about as much as a row, which bounds `per_token` at a `usual` of 0.
    highest = _ROWS_PER_TOKEN_MAX * (batch + _FIXED_ROWS) / batch
    _confine(estimate, _PER_TOKEN, highest / (1 + highest * estimate.usual))


@kernel
def _move_usual(estimate: Estimate, shift: float) -> None:
    """Shift `usual`, and restate the estimate so that its predictions stay the same."""
    means, covariances = estimate.means, estimate.covariances
    factor = max(1 + means[_PER_TOKEN] * shift, _SLOWDOWN_MIN)
    estimate.usual += shift
    means[_LEVEL] += math.log(factor)
    means[_PER_TOKEN] /= factor
    means[_PER_STEP] /= factor
    for across, along in ((_DIMS, 1), (1, _DIMS)):  # The rows, and then the columns.
        for other in range(_DIMS):
            index = _PER_TOKEN * across + other * along
            covariances[_LEVEL * across + other * along] += covariances[index] * shift / factor
            covariances[index] /= factor * factor


@kernel
def _spread(costs: Costs, estimate: Estimate) -> float:
    """Fill in each term's covariance with the step's log time, and return that time's variance."""
    variance = estimate.noise
    for term in range(_DIMS):
        spread = 0.0
        for other in range(_DIMS):
            spread += estimate.covariances[term * _DIMS + other] * costs.slopes[other]
        costs.spreads[term] = spread
        variance += spread * costs.slopes[term]
    return variance


@kernel
def _confine(estimate: Estimate, term: int, highest: float) -> None:
    """Clamp a term to [0, highest]. The others move with it, so past steps stay explained."""
    mean = estimate.means[term]
    excess = (mean - min(max(mean, 0.0), highest)) / estimate.covariances[term * _DIMS + term]
    for other in range(_DIMS):
        estimate.means[other] -= excess * estimate.covariances[other * _DIMS + term]
    estimate.means[_PER_STEP] = max(estimate.means[_PER_STEP], 0.0)


@kernel
def _perturbed(estimate: Estimate, term: int, deviations: float) -> float:
    deviation = math.sqrt(max(estimate.covariances[term * _DIMS + term], 0.0))
    return max(estimate.means[term] + deviations * deviation, 0.0)
