"""Implement `min_confidence: "auto"`: give an engine only the tokens that are worth verifying.

A token with cumulative probability p adds p tokens to its step, and some time. It pays if p is more
than the engine would generate in that time anyway. A step's tokens together must also cover the
fixed cost of having any draft.
"""

from typing import Final

from ngramd.shm.client import drafts
from ngramd.shm.client.governor import costs
from ngramd.shm.client.governor.calibration import calibrated, learn_outcome
from ngramd.shm.client.histories import draft_parent, saved_confidence_index
from ngramd.shm.client.state import SLOT_MASK, TRIMS, Governor, Owner, Request, Row, Step
from ngramd.shm.limits import PADDING
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import words
from ngramd.shm.wire.records import CONFIDENCE_MIN_SCALE, CONFIDENCE_SCALE

_AVERAGED_STEPS: Final = 64
_AVERAGED_STEPS_MIN: Final = 8  # A large batch is averaged over fewer steps, down to this.
_AVERAGED_ROWS: Final = 512  # The further steps of its average hold about this many rows.
_THRESHOLD_MAX: Final = 0.95
_DRAIN_ROWS: Final = 2  # A batch that has lost so many, and gained none, is taken to be draining.
_CONFIDENCE_MIN_SHARE: Final = 1 / 3  # Drafting past the threshold shows when it is too high.
_EXPLORATION: Final = 0.4  # In standard deviations of the costs' estimates.
_IDLE_STEPS_MAX: Final = 48  # After so many with no draft, one is tried with no entry price.
_BUSY_STEPS_MAX: Final = 96  # After so many steps with drafts, one is tried with none.
_TRIAL_LOSS_MAX: Final = 0.3  # That trial may lose at most this share of a step.
_LOSS_MAX: Final = 0.005  # The governor rests if asking loses more than this share of a step.
_REST_STEPS: Final = 15  # A rest is this many steps that do not ask the workers.
_COUNTED_LOSS_MAX: Final = 0.05  # This cap keeps one late step from causing a rest.
_MODULUS: Final = (1 << 31) - 1  # This and the multiplier define Lehmer's random number generator.
_MULTIPLIER: Final = 48_271


@kernel
def score_last_draft(governor: Governor, step: Step, row: Row, request: Request) -> None:
    """Learn from the request's last draft. Call before the row's new tokens join the history."""
    draft, count = words(request.history.span), row.token_count
    reached = -1
    for index in range(count):  # Only the children of a right token are tested.
        token, parent = words(step.new_tokens.span)[row.first_token + index], reached
        for position in range(parent + 1, request.untrimmed_len):
            if draft_parent(request, position) == parent:
                is_right = draft[request.history.length + position] == token
                confidence = draft[saved_confidence_index(request, position)]
                learn_outcome(governor.calibration, confidence, is_right)
                reached = position if is_right else reached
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
        costs.widen_step_cost(estimate)
    per_token = costs.token_cost(estimate, batch, _deviate(governor))
    per_step = costs.step_cost(estimate, _deviate(governor))
    slower = costs.slowdown(estimate, batch, batch * governor.drafted, governor.drafting_steps)
    governor.tokens_per_step = batch * (1 + governor.accepted) / slower
    worth = _worth_in_a_drain(batch, per_token) if governor.rows_gone >= _DRAIN_ROWS else 1.0
    governor.threshold = min(governor.tokens_per_step * per_token / worth, _THRESHOLD_MAX)
    is_charged = governor.idle_steps < _IDLE_STEPS_MAX
    governor.entry_price = governor.tokens_per_step * per_step * is_charged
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
    """Return a token's worth in a batch that is not refilled, relative to one that is.

    The token still saves its own row. But it saves a step's fixed cost only if its request ends
    last, which those with good drafts seldom do. So it gets half of its share of that cost.
    """
    rows_part = min(batch * per_token, 1.0)
    return rows_part + (1 - rows_part) * (1 + 1 / batch) / 2


@kernel
def _weigh(governor: Governor, step: Step, row: int, request: Request) -> float:
    """Calibrate a draft, set `draft_len` to the part that pays, and return its gain in tokens.

    A tree's nodes come likeliest first, so the part that pays is a prefix there too.
    """
    packed, cumulative = words(step.packed_drafts.span), governor.cumulative
    first = drafts.confidence_index(step.batch, step.k, row)
    cumulative[0], surplus = 1.0, 0.0
    request.untrimmed_len, request.draft_len = request.draft_len, 0
    for position in range(request.untrimmed_len):
        confidence = packed[first + position]
        words(request.history.span)[saved_confidence_index(request, position)] = confidence
        probability = calibrated(governor.calibration, confidence)
        packed[first + position] = round(probability * CONFIDENCE_SCALE)
        cumulative[position + 1] = cumulative[draft_parent(request, position) + 1] * probability
        if cumulative[position + 1] >= governor.threshold:
            request.draft_len += 1
            surplus += cumulative[position + 1] - governor.threshold
    return surplus


@kernel
def _shorten(step: Step, row: int, request: Request) -> None:
    packed = words(step.packed_drafts.span)
    for position in range(request.draft_len, packed[drafts.length_index(row)]):
        packed[drafts.token_index(step.batch, step.k, row) + position] = PADDING
        packed[drafts.confidence_index(step.batch, step.k, row) + position] = 0
        if request.wants_trees:
            packed[drafts.parent_offset_index(step.batch, step.k, row) + position] = 0
    packed[drafts.length_index(row)] = request.draft_len


@kernel
def _weigh_asking(governor: Governor, step: Step, surplus: float, spent_ns: int) -> None:
    """Start a rest if waiting for the workers costs more than their drafts gain."""
    estimate = costs.estimate_for(governor.costs, step.batch)
    if estimate.samples:
        waiting_cost = spent_ns / costs.usual_step_ns(estimate, step.batch)
        gain = surplus / governor.tokens_per_step - waiting_cost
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
    """Draw a random deviation for a cost, so that the less is known, the more is explored."""
    total = 0.0
    for _ in range(3):  # Their sum is near enough to normal, with a deviation of a half.
        governor.seed = max(governor.seed, 1) * _MULTIPLIER % _MODULUS
        total += governor.seed / _MODULUS - 0.5
    return 2 * total * _EXPLORATION
