"""Learn how long an engine's steps take, from what they hold and the time between them.

A step of B requests, n drafted tokens and p prefill tokens computes x = B + n + weight * p tokens.
The logarithm of its time is taken to be

    level + growth * log B + curve(log x) + any_draft * (n > 0) + miss * (it had no full graph)

The curve is piecewise linear. Its slope is near 0 where the device is memory-bound and near 1 where
it is compute-bound, so prefills show what long drafts would cost. Since the terms are shares of a
step, they hold while the host's speed or the contexts' length moves the level. Each range of batch
sizes has an extended Kalman filter of its own.
"""

import math
from typing import Annotated, Final

import numpy as np

from ngramd.shm.limits import REQUESTS_MAX
from ngramd.shm.native.arithmetic import highest_bit
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import clear_struct, copy_struct
from ngramd.shm.native.structs import Float64, Struct, struct

_LEVEL, _GROWTH, _ANY_DRAFT, _MISS, _LOG_WEIGHT = range(5)
_ASKED: Final = 5  # An engine that loses its overlap by asking takes exp(level) * asked longer.
# A prefill that is a pass of its own adds exp(level) * (exp(own_fixed) + exp(own_rate) * p / 256).
_OWN_FIXED, _OWN_RATE = 6, 7
_OWN_TOKENS: Final = 256
_CURVE: Final = 8  # The curve has a slope for each doubling of x.
_SEGMENTS: Final = 14
_DIMS: Final = _CURVE + _SEGMENTS
_DOUBLING: Final = math.log(2)

_MIDDLES: Final = 2 ** (np.arange(_SEGMENTS) + 0.5)
_PRIOR_KNEE: Final = 100  # A device is compute-bound from about this many tokens.
_PRIOR_MEANS: Final = np.array(
    [0, 0.1, 0.02, 0.05, 0, 0.1, -1, 0, *(_MIDDLES / (_MIDDLES + _PRIOR_KNEE))]
)
_PRIOR: Final = np.diag(np.array([2, 0.25, 0.15, 0.2, 0.2, 0.5, 1, 1.5, *[0] * _SEGMENTS]) ** 2)
_DISTANCES: Final = np.abs(np.arange(_SEGMENTS) - np.arange(_SEGMENTS)[:, None])
_PRIOR[_CURVE:, _CURVE:] = 0.3**2 * 0.85**_DISTANCES  # Neighbouring slopes are alike.
_LOWEST: Final = np.array([-np.inf, -0.5, 0, 0, -1.5, 0, -8, -8, *[0] * _SEGMENTS])
_HIGHEST: Final = np.array([np.inf, 1.5, 5, 5, 1, 5, 3, 6, *[1.05] * _SEGMENTS])
# What a step adds to each variance, as a share of the noise's.
_DRIFTS: Final = np.array([2e-2, 1e-4, 1e-4, 1e-4, 1e-4, 1e-4, 1e-3, 1e-2, *[3e-4] * _SEGMENTS])
_RESTING_DRIFT: Final = 1e-4  # After a long rest, the cost of asking is in doubt again.

_FIRST_NOISE: Final = 0.1**2
_NOISE_MIN: Final = 0.01**2
_NOISE_STEPS: Final = 32
_OUTLIER_SQUARE: Final = 3.0**2
_PAUSE_DEVIATIONS: Final = 1.0  # A lone slow step counts as this far off.
EXPLORATION: Final = 0.4  # This and the next are in standard deviations.
_OPTIMISM: Final = 1.0
_RANGES: Final = REQUESTS_MAX.bit_length()
_MODULUS: Final = (1 << 31) - 1  # This and the multiplier define Lehmer's random number generator.
_MULTIPLIER: Final = 48_271


@struct
class Shape(Struct):
    """The engine says in this what its last step held."""

    reports: int  # How many of its steps have been described since the client's last step.
    batch: int
    verified: int  # Draft positions, in all rows, less `head_positions`.
    prefill_tokens: int
    missed_graph: bool
    head_positions: int  # A draft head's. They count as part of the batch, which is always run.


@struct
class Terms(Struct):
    values: Annotated[list[Float64], _DIMS]


@struct
class Estimate(Struct):
    first_batch: int  # 0 until this range is first met.
    samples: int
    plain_samples: int  # Those that had no drafts of ours.
    tokens_reached: Float64  # The largest x so far.
    noises: Annotated[list[Float64], 2]  # The variance of log time, without and with a prefill.
    outlier: Float64  # The last step's error if it was an outlier, or else 0.
    means: Terms
    covariances: Annotated[list[Float64], _DIMS * _DIMS]


@struct
class Costs(Struct):
    last_range: int
    seed: int
    samples: int  # This and the next are the sums over all ranges.
    plain_samples: int
    drawn: Terms  # The terms that the next step is planned with. See `draw_terms`.
    slopes: Terms  # The last step's log time's derivative by each term.
    last_slopes: Terms
    spreads: Terms  # Scratch.
    factor: Annotated[list[Float64], _DIMS * _DIMS]  # Scratch.
    estimates: Annotated[list[Estimate], _RANGES]


@kernel
def estimate_for(costs: Costs, batch: int) -> Estimate:
    """Return the estimate for a batch size's range. A new range starts from the last one used."""
    number = min(highest_bit(batch + 3) - 2, _RANGES - 1)  # They are 1 to 4, 5 to 12, and so on.
    estimate, last = costs.estimates[number], costs.estimates[costs.last_range]
    if estimate.first_batch == 0:
        for term in range(_DIMS):
            estimate.means.values[term] = _PRIOR_MEANS[term]
            for other in range(_DIMS):
                estimate.covariances[term * _DIMS + other] = _PRIOR[term, other]
        if last.samples:
            copy_struct(estimate.means, last.means)
        for kind in range(2):
            estimate.noises[kind] = last.noises[kind] or _FIRST_NOISE
        estimate.first_batch, estimate.tokens_reached = batch, batch
    costs.last_range = number
    return estimate


@kernel
def step_ns(costs: Costs, batch: int, verified: float, prefill: float, missed: float) -> float:
    """Predict a step's time by the drawn terms. The unit is ns only once `has_samples`."""
    estimate = costs.estimates[costs.last_range]
    return math.exp(_log_time(estimate, costs.drawn, batch, verified, prefill, missed))


@kernel
def mean_ns(costs: Costs, batch: int, verified: float, prefill: float, missed: float) -> float:
    """Predict a step's time as `step_ns` does, but by the best estimates of the terms."""
    estimate = estimate_for(costs, batch)
    return math.exp(_log_time(estimate, estimate.means, batch, verified, prefill, missed))


@kernel
def fixed_ns(costs: Costs, batch: int, plain_ns: float) -> float:
    """Return the part of a plain step's time that the smallest batch would take too."""
    smallest, means = costs.estimates[0], estimate_for(costs, batch).means.values
    if smallest.samples:
        least = _log_time(smallest, smallest.means, smallest.first_batch, 0.0, 0.0, 0.0)
        return min(math.exp(least), plain_ns)
    slope = means[_GROWTH] + means[_CURVE + min(highest_bit(batch), _SEGMENTS - 1)]
    return plain_ns * min(max(1 - slope, 0.0), 1.0)


@kernel
def has_timed_plain_step(costs: Costs, batch: int) -> bool:
    """Return whether predictions for this batch size rest on real steps, plain ones too."""
    return costs.plain_samples > 0 and estimate_for(costs, batch).samples > 0


@kernel
def count_plain_samples(costs: Costs) -> int:
    return costs.estimates[costs.last_range].plain_samples


@kernel
def has_samples(costs: Costs) -> bool:
    return costs.estimates[costs.last_range].samples > 0


@kernel
def decode_share(costs: Costs, decode_tokens: float, prefill: float) -> float:
    """Return the share of a step's time that its prefill tokens would not take in any step."""
    weighted = prefill * math.exp(costs.drawn.values[_LOG_WEIGHT])
    tokens = decode_tokens + weighted
    return 1 - min(slope_at(costs, tokens), 1.0) * weighted / tokens


@kernel
def slope_at(costs: Costs, tokens: float) -> float:
    """Return by how many percent a step slows for one percent more tokens."""
    return costs.drawn.values[_CURVE + min(highest_bit(int(tokens)), _SEGMENTS - 1)]


@kernel
def overlap_ns(costs: Costs) -> tuple[float, float]:
    """Return the time that a step loses with its overlap, and the deviation of that estimate."""
    estimate = costs.estimates[costs.last_range]
    level_ns = math.exp(costs.drawn.values[_LEVEL])
    variance = 0.0
    for term in _ASKED, _ANY_DRAFT:  # A rest saves both, and seldom tells them apart.
        for other in _ASKED, _ANY_DRAFT:
            variance += estimate.covariances[term * _DIMS + other]
    variance = min(max(variance, 0.0), estimate.covariances[_ASKED * _DIMS + _ASKED])
    return level_ns * estimate.means.values[_ASKED], level_ns * math.sqrt(variance)


@kernel
def draw_terms(costs: Costs, batch: int, boldness: float) -> None:
    """Draw the terms from around their estimates, so that the less is known, the more is tried."""
    estimate, factor = estimate_for(costs, batch), costs.factor
    normals = costs.spreads.values
    for term in range(_DIMS):
        normals[term], deviation = _draw_normal(costs), 0.0
        for column in range(term + 1):  # This is a row of the covariance's Cholesky factor.
            rest = estimate.covariances[term * _DIMS + column]
            for earlier in range(column):
                rest -= factor[term * _DIMS + earlier] * factor[column * _DIMS + earlier]
            pivot = math.sqrt(max(rest, 1e-9)) if column == term else 0.0
            factor[term * _DIMS + column] = pivot or rest / factor[column * _DIMS + column]
            deviation += factor[term * _DIMS + column] * normals[column]
        value = estimate.means.values[term] + boldness * deviation
        costs.drawn.values[term] = min(max(value, _LOWEST[term]), _HIGHEST[term])
    # Far past the largest step so far, assume the worst: one wrong guess there costs many steps.
    for segment in range(highest_bit(int(estimate.tokens_reached) + 8) + 1, _SEGMENTS):
        costs.drawn.values[_CURVE + segment] = 1


@kernel
def retry_drafts(costs: Costs, plain_steps: int) -> None:
    """Waive the cost of having any draft if that is long untested, and the longer if it is high."""
    estimate = costs.estimates[costs.last_range]
    known = estimate.means.values[_ANY_DRAFT]
    due = 48 + int(200 * known)
    if plain_steps == due:
        estimate.covariances[_ANY_DRAFT * _DIMS + _ANY_DRAFT] += (known / 2) ** 2
    if plain_steps >= due:
        costs.drawn.values[_ANY_DRAFT] = 0


@kernel
def favor_drafting(costs: Costs, batch: int) -> None:
    """Lower the drawn cost of one position per row by its uncertainty, so that it gets tried.

    An engine cannot try a few positions instead if it has only widths, or would lose its graph.
    """
    estimate, changes = costs.estimates[costs.last_range], costs.spreads.values
    clear_struct(costs.spreads)
    changes[_ANY_DRAFT] = 1
    for segment in range(_SEGMENTS):
        changes[_CURVE + segment] = _span(segment, math.log(batch), math.log(2 * batch))
    variance = 0.0
    for term in range(_DIMS):
        for other in range(_DIMS if changes[term] else 0):
            variance += changes[term] * estimate.covariances[term * _DIMS + other] * changes[other]
    for term in range(_CURVE, _DIMS):
        lowered = costs.drawn.values[term] - _OPTIMISM * math.sqrt(max(variance, 0.0)) / _DOUBLING
        costs.drawn.values[term] = max(lowered, 0.0) if changes[term] else costs.drawn.values[term]


@kernel
def learn_cost(costs: Costs, shape: Shape, is_mixed: bool, had_asked: bool, time_ns: int) -> None:
    """Update the filter with one step's time. Unless `is_mixed`, its prefill was a pass apart."""
    estimate = estimate_for(costs, shape.batch + shape.head_positions)
    means, covariances = estimate.means.values, estimate.covariances
    copy_struct(costs.last_slopes, costs.slopes)
    error = math.log(max(time_ns, 1)) - _linearize(costs, estimate, shape, is_mixed, had_asked)
    if estimate.samples == 0:
        means[_LEVEL], error = means[_LEVEL] + error, 0.0
    estimate.samples, costs.samples = estimate.samples + 1, costs.samples + 1
    estimate.plain_samples += shape.verified == 0
    costs.plain_samples += shape.verified == 0
    kind = int(shape.prefill_tokens > 0)
    variance = estimate.noises[kind] + _spread(costs, estimate)
    surprise = error * error / variance
    is_outlier, former = surprise > _OUTLIER_SQUARE, estimate.outlier
    estimate.outlier = error * is_outlier
    # A lone slow step is probably a pause. If not, it will recur, and move the terms gradually.
    is_pause = is_outlier and former <= 0 < error
    if is_pause:
        error, surprise = _PAUSE_DEVIATIONS * math.sqrt(variance), 2.0
    elif is_outlier:
        _widen(costs, estimate, error, former == 0)
        variance = estimate.noises[kind] + _spread(costs, estimate)
    noise = estimate.noises[kind] * (1 + (min(surprise, _OUTLIER_SQUARE) - 1) / _NOISE_STEPS)
    estimate.noises[kind] = max(noise, _NOISE_MIN)
    for term in range(_DIMS):
        gain = costs.spreads.values[term] / variance
        means[term] += gain * error
        for other in range(0 if is_pause else _DIMS):
            covariances[term * _DIMS + other] -= gain * costs.spreads.values[other]
        if covariances[term * _DIMS + term] < _PRIOR[term, term]:
            covariances[term * _DIMS + term] += _DRIFTS[term] * estimate.noises[0]
    if not had_asked and covariances[_ASKED * _DIMS + _ASKED] < _PRIOR[_ASKED, _ASKED]:
        covariances[_ASKED * _DIMS + _ASKED] += _RESTING_DRIFT
    for term in range(_DIMS):
        _confine(estimate, term)


@kernel
def _log_time(
    estimate: Estimate, terms: Terms, batch: int, verified: float, prefill: float, missed: float
) -> float:
    values = terms.values
    weighted = prefill * math.exp(values[_LOG_WEIGHT]) if prefill else 0.0
    log_first = math.log(estimate.first_batch)
    total = values[_LEVEL] + values[_GROWTH] * (math.log(batch) - log_first)
    total += values[_ANY_DRAFT] * min(verified, 1.0) * batch / (batch + weighted)
    log_tokens = math.log(batch + verified + weighted)
    for segment in range(_SEGMENTS):
        total += values[_CURVE + segment] * _span(segment, log_first, log_tokens)
    return total + values[_MISS] * missed


@kernel
def _span(segment: int, start: float, end: float) -> float:
    """Return how much of the way from `start` to `end`, in log x, lies in a segment."""
    low = segment * _DOUBLING
    high = low + _DOUBLING if segment < _SEGMENTS - 1 else math.inf
    return min(max(end, low), high) - min(max(start, low), high)


@kernel
def _linearize(
    costs: Costs, estimate: Estimate, shape: Shape, is_mixed: bool, had_asked: bool
) -> float:
    """Fill in `costs.slopes` for a step, and return its predicted log time."""
    means, slopes = estimate.means.values, costs.slopes.values
    batch = shape.batch + shape.head_positions
    prefill, missed = float(shape.prefill_tokens * is_mixed), 1.0 * shape.missed_graph
    weighted = prefill * math.exp(means[_LOG_WEIGHT])
    tokens = batch + shape.verified + weighted
    estimate.tokens_reached = max(estimate.tokens_reached, tokens)
    slopes[_GROWTH] = math.log(batch / estimate.first_batch)
    slopes[_ANY_DRAFT] = min(shape.verified, 1) * batch / (batch + weighted)
    slopes[_MISS] = missed
    last_segment = min(highest_bit(int(tokens)), _SEGMENTS - 1)
    slopes[_LOG_WEIGHT] = means[_CURVE + last_segment] * weighted / tokens
    for segment in range(_SEGMENTS):
        slopes[_CURVE + segment] = _span(segment, math.log(estimate.first_batch), math.log(tokens))
    log_time = _log_time(estimate, estimate.means, batch, float(shape.verified), prefill, missed)
    # These three parts of the time are in units of exp(level).
    main, lost = math.exp(log_time - means[_LEVEL]), means[_ASKED] * had_asked
    own_fixed = own_tokens = 0.0
    if shape.prefill_tokens and not is_mixed:
        own_fixed = math.exp(means[_OWN_FIXED])
        own_tokens = math.exp(means[_OWN_RATE]) * shape.prefill_tokens / _OWN_TOKENS
    total = main + max(lost, 0.0) + own_fixed + own_tokens
    for term in range(_DIMS):
        slopes[term] *= main / total
    slopes[_LEVEL], slopes[_ASKED] = 1, had_asked / total
    slopes[_OWN_FIXED], slopes[_OWN_RATE] = own_fixed / total, own_tokens / total
    return means[_LEVEL] + math.log(total)


@kernel
def _spread(costs: Costs, estimate: Estimate) -> float:
    """Fill in each term's covariance with the step's log time, and return that time's variance."""
    variance = 0.0
    for term in range(_DIMS):
        spread = 0.0
        for other in range(_DIMS):
            spread += estimate.covariances[term * _DIMS + other] * costs.slopes.values[other]
        costs.spreads.values[term] = spread
        variance += spread * costs.slopes.values[term]
    return variance


@kernel
def _widen(costs: Costs, estimate: Estimate, error: float, is_lone: bool) -> None:
    """Blame an outlier on the host's speed, or a lone fast one on a fixed cost that it lacked."""
    estimate.covariances[_LEVEL] += error * error
    for term in _ANY_DRAFT, _MISS, _ASKED:
        change = costs.slopes.values[term] - costs.last_slopes.values[term]
        estimate.covariances[term * _DIMS + term] += (error * change * is_lone) ** 2


@kernel
def _confine(estimate: Estimate, term: int) -> None:
    """Clamp a term to its bounds. The others move with it, so past steps stay explained."""
    means = estimate.means.values
    excess = means[term] - min(max(means[term], _LOWEST[term]), _HIGHEST[term])
    excess /= estimate.covariances[term * _DIMS + term]
    for other in range(_DIMS if excess else 0):
        means[other] -= excess * estimate.covariances[other * _DIMS + term]


@kernel
def _draw_normal(costs: Costs) -> float:
    total = 0.0
    for _ in range(3):  # Their sum is near enough to normal, with a deviation of a half.
        costs.seed = max(costs.seed, 1) * _MULTIPLIER % _MODULUS
        total += costs.seed / _MODULUS - 0.5
    return 2 * total
