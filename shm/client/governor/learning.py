"""Learn from the engine's step that has just ended: what it accepted, and how long it took."""

from typing import Final

from ngramd.shm.client.governor import costs
from ngramd.shm.client.governor.calibration import learn_outcome
from ngramd.shm.client.governor.choice import plain_tokens, set_prices
from ngramd.shm.client.governor.speedup import estimate_step
from ngramd.shm.client.governor.state import Governor
from ngramd.shm.client.histories import draft_parent, saved_confidence_index
from ngramd.shm.client.state import Owner, Request, Row, Step
from ngramd.shm.limits import SHADOW
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import words

_AVERAGED_STEPS: Final = 64
_AVERAGED_STEPS_MIN: Final = 8  # A large batch is averaged over fewer steps, down to this.
_AVERAGED_ROWS: Final = 512  # The further steps of its average hold about this many rows.
_AVERAGED_PREFILLS: Final = 16
_SAMPLES_BEFORE_WAKING: Final = 8
# An engine's host takes this many steps to get ahead of its device, or to be caught up with.
SETTLING_STEPS: Final = 2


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
    governor.rows_seen += request.has_stepped
    governor.tokens_gained += count * request.has_stepped
    request.has_stepped = True


@kernel
def learn_from_step(owner: Owner, step: Step) -> None:
    """Update the costs and the averages, and set the prices for the step that is being drafted."""
    governor, shape, batch = owner.governor, step.shape, step.batch
    # If no request has had an earlier step, the engine may have been idle until it woke.
    began_ns = governor.ended_ns if governor.rows_seen else governor.woke_ns
    time_ns = governor.assumed_step_ns or step.called_ns - began_ns
    if shape.reports == 1 and shape.batch:
        # An engine's first steps may compile, and its first sample weighs most.
        if began_ns and (governor.rows_seen or governor.costs.samples >= _SAMPLES_BEFORE_WAKING):
            _learn_time(governor, step, time_ns)
        if governor.rows_seen:
            _average(governor, step, owner.switch.mode == SHADOW)
    if shape.reports and shape.batch and began_ns:
        estimate_step(owner, step, float(time_ns))
    if shape.reports:
        gone = governor.rows_gone + governor.last_batch - batch
        governor.rows_gone, governor.last_batch = gone if governor.rows_seen == batch else 0, batch
    governor.rows_seen = governor.tokens_gained = governor.assumed_step_ns = 0
    governor.head_gained = governor.merge_gained = 0
    if step.asked_k:
        costs.draw_terms(governor.costs, plain_tokens(governor, batch), costs.EXPLORATION)
        costs.retry_drafts(governor.costs, governor.plain_steps)
        abilities = governor.abilities
        if governor.plain_steps and (abilities.has_graphs or not abilities.is_ragged):
            costs.favor_drafting(governor.costs, plain_tokens(governor, batch))
        set_prices(governor, batch)


@kernel
def average_span(rows: int) -> int:
    """Return over how many steps of this size the quicker averages are taken."""
    return min(_AVERAGED_STEPS, _AVERAGED_STEPS_MIN + _AVERAGED_ROWS // rows)


@kernel
def _learn_time(governor: Governor, step: Step, time_ns: int) -> None:
    abilities, streak = governor.abilities, governor.asking_streak
    if abs(streak) > SETTLING_STEPS or not abilities.loses_overlap:
        had_asked = abilities.loses_overlap and streak > 0
        costs.learn_cost(governor.costs, step.shape, abilities.mixes_prefills, had_asked, time_ns)


@kernel
def _average(governor: Governor, step: Step, is_shadow: bool) -> None:
    traffic, shape, rows = governor.traffic, step.shape, governor.rows_seen
    governor.plain_steps = 0 if shape.verified else governor.plain_steps + 1
    traffic.steps += 1
    slow, quick = min(traffic.steps, _AVERAGED_STEPS), min(traffic.steps, average_span(rows))
    traffic.head_accepted += (governor.head_gained / rows - traffic.head_accepted) / quick
    if governor.asking_streak > 0:
        traffic.merge_gain += (governor.merge_gained / rows - traffic.merge_gain) / slow
    traffic.mixed_share += (min(shape.prefill_tokens, 1) - traffic.mixed_share) / _AVERAGED_STEPS
    if shape.prefill_tokens:
        prefills = _AVERAGED_PREFILLS if traffic.prefill_tokens else 1
        traffic.prefill_tokens += (shape.prefill_tokens - traffic.prefill_tokens) / prefills
    if is_shadow:  # The rest then describe the steps that `shadowing.py` imagines.
        return
    traffic.accepted += (max(governor.tokens_gained / rows - 1, 0.0) - traffic.accepted) / quick
    traffic.verified += (shape.verified / shape.batch - traffic.verified) / quick
    traffic.drafting_share += (min(shape.verified, 1) - traffic.drafting_share) / quick
    if shape.verified and not (shape.prefill_tokens and governor.abilities.mixes_prefills):
        traffic.missed_share += (shape.missed_graph - traffic.missed_share) / quick
