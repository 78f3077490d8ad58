"""`min_confidence: "auto"`: hand an engine only the drafted tokens that pay for their verifying.

A token whose running chance is p adds p tokens to its step, and some time. It pays if p is more
than the engine would make in that time anyway. The step's tokens together must pay for having any.
"""

from typing import Final

from ngramd.shm.client import drafts
from ngramd.shm.client.governor import costs
from ngramd.shm.client.governor.calibration import calibrated, learn_outcome
from ngramd.shm.client.histories import confidence_position, guessed_parent
from ngramd.shm.client.state import SLOT_MASK, TRIMS, Governor, Owner, Request, Row, Step
from ngramd.shm.limits import PADDING
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import words
from ngramd.shm.wire.records import CONFIDENCE_MIN_SCALE, CONFIDENCE_SCALE

_AVERAGED_STEPS: Final = 64
_AVERAGED_STEPS_MIN: Final = 8  # A large batch needs few,
_AVERAGED_ROWS: Final = 512  # once it has seen so many rows.
_THRESHOLD_MAX: Final = 0.95
_DRAIN_ROWS: Final = 2  # A batch that has lost so many, and gained none, is taken to be draining.
_CONFIDENCE_MIN_SHARE: Final = (
    1 / 3
)  # Workers guess past the threshold, or it could never prove too high.
_EXPLORATION: Final = 0.4  # In deviations of the costs' estimates.
_IDLE_STEPS_MAX: Final = 48  # With no draft. Then a step is tried as if having any were free.
_BUSY_STEPS_MAX: Final = 96  # With drafts. Then one is tried with none,
_TRIAL_LOSS_MAX: Final = 0.3  # if that loses no more than this share of a step.
_LOSS_MAX: Final = 0.005  # Of a step. If asking loses more than this,
_REST_STEPS: Final = 15  # so many steps go without.
_COUNTED_LOSS_MAX: Final = 0.05  # So that one late step is no reason to.
_MODULUS: Final = (1 << 31) - 1  # Of Lehmer's generator.
_MULTIPLIER: Final = 48_271


@kernel
def judge_guess(governor: Governor, step: Step, row: Row, request: Request) -> None:
    """Call before the row's new tokens join the history."""
    guess, count = words(request.history.span), row.token_count
    reached = -1
    for index in range(count):  # Only the children of a right token are put to the test.
        token, parent = words(step.new_tokens.span)[row.first_token + index], reached
        for place in range(parent + 1, request.guess_len):
            if guessed_parent(request, place) == parent:
                is_right = guess[request.history.length + place] == token
                confidence = guess[confidence_position(request, place)]
                learn_outcome(governor.calibration, confidence, is_right)
                reached = place if is_right else reached
            if not request.wants_trees:
                break
        if reached == parent:
            break
    if step.k and 0 < request.last_step == governor.steps:
        governor.rows_seen += 1
        governor.tokens_verified += request.draft_len
        governor.tokens_gained += count
    request.last_step = governor.steps + 1 if step.k else 0


@kernel
def plan_step(governor: Governor, step: Step) -> None:
    """Learn from the engine's step that has just ended, and set the prices for its next."""
    batch = step.batch
    # Any other row was a prefill, or has been through several steps.
    if governor.rows_seen == batch and governor.ended_ns:
        elapsed_ns = step.called_ns - governor.ended_ns
        costs.learn_cost(governor.costs, batch, governor.tokens_verified, elapsed_ns)
    if governor.rows_seen:
        _average(governor, governor.rows_seen)
    gone = governor.rows_gone + governor.last_batch - batch
    governor.rows_gone, governor.last_batch = gone if governor.rows_seen == batch else 0, batch
    governor.steps += 1
    governor.rows_seen = governor.tokens_verified = governor.tokens_gained = 0
    estimate = costs.estimate_for(governor.costs, batch)
    if governor.idle_steps == _IDLE_STEPS_MAX:
        costs.doubt_step_cost(estimate)
    per_token = costs.token_cost(estimate, batch, _deviate(governor))
    per_step = costs.step_cost(estimate, _deviate(governor))
    slower = costs.slowdown(estimate, batch, batch * governor.drafted, governor.drafting_steps)
    governor.tokens_per_step = batch * (1 + governor.accepted) / slower
    worth = _worth_in_a_drain(batch, per_token) if governor.rows_gone >= _DRAIN_ROWS else 1.0
    governor.threshold = min(governor.tokens_per_step * per_token / worth, _THRESHOLD_MAX)
    governor.entry_price = (
        governor.tokens_per_step * per_step * (governor.idle_steps < _IDLE_STEPS_MAX)
    )
    step.confidence_min = int(governor.threshold * _CONFIDENCE_MIN_SHARE * CONFIDENCE_MIN_SCALE)
    if governor.rest_steps:
        governor.rest_steps -= 1
        step.asked_k = 0


@kernel
def govern_drafts(owner: Owner, step: Step) -> None:
    """Calibrate the step's confidences, and cut its drafts to what pays."""
    governor, packed = owner.governor, words(step.packed_drafts.span)
    surplus = 0.0
    for row in range(step.batch):
        if packed[drafts.length_index(row)]:
            request = owner.requests[step.rows[row].handle & SLOT_MASK]
            surplus += _weigh(governor, step, row, request)
    if governor.mode != TRIMS:
        return
    is_trial = governor.busy_steps >= _BUSY_STEPS_MAX
    pays = surplus > governor.entry_price + is_trial * _TRIAL_LOSS_MAX * governor.tokens_per_step
    for row in range(step.batch):
        if packed[drafts.length_index(row)]:
            request = owner.requests[step.rows[row].handle & SLOT_MASK]
            request.draft_len *= pays
            _shorten(step, row, request)
    governor.idle_steps = 0 if pays else governor.idle_steps + 1
    governor.busy_steps = governor.busy_steps + 1 if pays else 0
    if step.asked_k:
        _weigh_asking(governor, step, max(surplus - governor.entry_price, 0.0), owner.spent_ns)
    governor.ended_ns = owner.began_ns + owner.spent_ns


@kernel
def _worth_in_a_drain(batch: int, per_token: float) -> float:
    """Of a token, in a batch that is not refilled, over its worth in one that is.

    It still spares its own row. But it spares a step's fixed part only if its request ends last,
    and those with good drafts seldom do. So it gets half of its share of that part.
    """
    rows_part = min(batch * per_token, 1.0)
    return rows_part + (1 - rows_part) * (1 + 1 / batch) / 2


@kernel
def _weigh(governor: Governor, step: Step, row: int, request: Request) -> float:
    """Return by how many tokens the part of the draft that pays does so.

    A tree's nodes come likeliest first, so its first places are kept too.
    """
    packed, cumulative_probabilities = (
        words(step.packed_drafts.span),
        governor.cumulative_probabilities,
    )
    first = drafts.confidence_index(step.batch, step.k, row)
    cumulative_probabilities[0], surplus = 1.0, 0.0
    request.guess_len, request.draft_len = request.draft_len, 0
    for place in range(request.guess_len):
        confidence = packed[first + place]
        words(request.history.span)[confidence_position(request, place)] = confidence
        probability = calibrated(governor.calibration, confidence)
        packed[first + place] = round(probability * CONFIDENCE_SCALE)
        running = cumulative_probabilities[place + 1] = (
            cumulative_probabilities[guessed_parent(request, place) + 1] * probability
        )
        if running >= governor.threshold:
            request.draft_len += 1
            surplus += running - governor.threshold
    return surplus


@kernel
def _shorten(step: Step, row: int, request: Request) -> None:
    packed = words(step.packed_drafts.span)
    for place in range(request.draft_len, packed[drafts.length_index(row)]):
        packed[drafts.token_index(step.batch, step.k, row) + place] = PADDING
        packed[drafts.confidence_index(step.batch, step.k, row) + place] = 0
        if request.wants_trees:
            packed[drafts.parent_offset_index(step.batch, step.k, row) + place] = 0
    packed[drafts.length_index(row)] = request.draft_len


@kernel
def _weigh_asking(governor: Governor, step: Step, surplus: float, spent_ns: int) -> None:
    """Where hardly anything pays, the wait for the workers may cost more than their drafts gain."""
    estimate = costs.estimate_for(governor.costs, step.batch)
    if estimate.samples:
        gain = surplus / governor.tokens_per_step - spent_ns / costs.usual_step_ns(
            estimate, step.batch
        )
        governor.net_gain += (max(gain, -_COUNTED_LOSS_MAX) - governor.net_gain) / _AVERAGED_STEPS
        if governor.net_gain < -_LOSS_MAX and gain < 0:
            governor.rest_steps = _REST_STEPS


@kernel
def _average(governor: Governor, batch: int) -> None:
    steps_max = min(_AVERAGED_STEPS, _AVERAGED_STEPS_MIN + _AVERAGED_ROWS // batch)
    governor.steps_averaged = steps = min(governor.steps_averaged + 1, steps_max)
    governor.accepted += (max(governor.tokens_gained / batch - 1, 0.0) - governor.accepted) / steps
    governor.drafted += (governor.tokens_verified / batch - governor.drafted) / steps
    governor.drafting_steps += (min(governor.tokens_verified, 1) - governor.drafting_steps) / steps


@kernel
def _deviate(governor: Governor) -> float:
    """Costs are drawn around their estimates, so the less is known, the more is tried."""
    total = 0.0
    for _ in range(3):  # Their sum is near enough to normal, with a deviation of a half.
        governor.seed = max(governor.seed, 1) * _MULTIPLIER % _MODULUS
        total += governor.seed / _MODULUS - 0.5
    return 2 * total * _EXPLORATION
