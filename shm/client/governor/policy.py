"""Implement `min_confidence: "auto"`: decide what to ask the workers for, and what to verify."""

from typing import Final

from ngramd.shm.client import drafts
from ngramd.shm.client.governor import forecast
from ngramd.shm.client.governor.calibration import calibrated
from ngramd.shm.client.governor.choice import (
    asking_ns,
    choose,
    clear_offers,
    count_chosen,
    mixed_share,
    offer,
)
from ngramd.shm.client.governor.costs import count_plain_samples
from ngramd.shm.client.governor.learning import SETTLING_STEPS
from ngramd.shm.client.governor.state import Governor
from ngramd.shm.client.governor.verifier import RAGGED
from ngramd.shm.client.histories import draft_parent, saved_confidence_index, useful_depth
from ngramd.shm.client.state import SLOT_MASK, Owner, Request, Step
from ngramd.shm.limits import PADDING
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import words
from ngramd.shm.wire.records import CONFIDENCE_MIN_SCALE, CONFIDENCE_SCALE

# Workers draft down to these shares of the threshold, which shows when it is too high. An engine
# that verifies positions whether they are filled or not gains from unlikely tokens too.
_CONFIDENCE_MIN_SHARE: Final = 1 / 3
_FILLING_SHARE: Final = 1 / 10
_WIDTH_DECAY: Final = 0.98
_AVERAGED_STEPS: Final = 64
_LOSS_MAX: Final = 0.005  # The governor rests if asking loses more than this share of a step.
_REST_STEPS_MIN: Final = 15  # A rest is a run of steps that do not ask the workers.
_REST_STEPS_MAX: Final = 127
_AVERAGED_WAITS: Final = 4
_FIRST_WAIT_NS: Final = 100_000
_TRIAL_REST_STEPS: Final = 3 * SETTLING_STEPS  # An engine needs so many to show its overlap.
_DOUBTFUL_STEPS: Final = 6  # A trial follows so many steps if asking may well be a loss.
# The live speed-up rests on plain steps, so each range of batch sizes gets its first few soon.
_EARLY_TRIALS: Final = 5
_EARLY_TRIAL_STEPS: Final = 32
_DOUBT_MIN: Final = 0.03
_TRIAL_SHARE: Final = 0.002  # This share of the time may be lost to steps that try no drafts.
_TRIAL_LOSS_MIN: Final = 0.1  # A trial is charged at least this share of a step.


@kernel
def limit_asking(governor: Governor, step: Step) -> None:
    """Set how much the step asks of the workers, by the last step's prices."""
    abilities = governor.abilities
    is_exact = abilities.is_ragged and not (abilities.has_graphs or abilities.runs_ahead)
    share = _CONFIDENCE_MIN_SHARE if is_exact else _FILLING_SHARE
    step.confidence_min = int(governor.threshold * share * CONFIDENCE_MIN_SCALE)
    if not (abilities.is_ragged or abilities.has_scheduler):  # Nodes past the width are wasted.
        step.asked_k = min(step.asked_k, 2 * int(governor.recent_width) + 7)
    if governor.rest_steps and (step.k or step.shape.reports):
        governor.rest_steps -= 1
        step.asked_k = 0


@kernel
def govern_drafts(owner: Owner, step: Step) -> None:
    """Calibrate the step's confidences, make its plan, and cut its drafts if no scheduler will."""
    governor, plan = owner.governor, step.plan
    plan.rest_steps, waited_ns = governor.rest_steps, max(owner.spent_ns - governor.hidden_ns, 0)
    if step.asked_k:
        _gather_offers(owner, step)
        _make_plan(governor, step, waited_ns)
        if governor.abilities.runs_ahead:
            _apply_to_forecasts(owner, step)
        else:
            _apply_to_drafts(owner, step)
    if step.asked_k == 0 or step.rows_missed == step.batch:  # The next drafts may not come either.
        plan.width = plan.first_len = plan.first_mixed_len = 0
        for index in range(step.batch):
            row = step.rows[index]
            outlook = owner.requests[row.handle & SLOT_MASK].outlook
            outlook.bin, outlook.planned_len = forecast.UNKNOWN, 0
            row.length = row.mixed_length = 0
    if governor.head_len:  # A scheduler's rest would stop the head too.
        plan.rest_steps = 0
    if step.shape.reports:
        governor.ended_ns = owner.began_ns + waited_ns
        governor.speedup.waited_ns = (governor.assumed_wait_ns or waited_ns) * (step.asked_k > 0)
        governor.woke_ns, streak = 0, governor.asking_streak
        governor.asking_streak = max(streak, 0) + 1 if step.asked_k else min(streak, 0) - 1


@kernel
def _gather_offers(owner: Owner, step: Step) -> None:
    """Offer the positions of the present drafts, or those that the next drafts should have."""
    governor = owner.governor
    abilities, offers = governor.abilities, governor.offers
    clear_offers(offers, step.draft_len_max, governor.head_len)
    for number in range(forecast.BINS if abilities.runs_ahead else 0):
        governor.forecasts.bins[number].rows = 0
    for index in range(step.batch):
        request = owner.requests[step.rows[index].handle & SLOT_MASK]
        _calibrate(governor, step, index, request)
        _accumulate(governor, step, index, request)
        if abilities.runs_ahead:
            _forecast(governor, step, request)
            continue
        for position in range(request.untrimmed_len):
            offer(offers, position, governor.cumulative[position + 1], 1)
        if _pads(governor) and useful_depth(request, step.k) < step.k:
            offers.can_pad = False
    for number in range(forecast.BINS if abilities.runs_ahead else 0):
        alike = governor.forecasts.bins[number]
        for position in range(step.k if alike.rows else 0):
            offer(offers, position, alike.cumulative[position], alike.rows)


@kernel
def _calibrate(governor: Governor, step: Step, index: int, request: Request) -> None:
    packed = words(step.packed_drafts.span)
    first = drafts.confidence_index(step.batch, step.k, index)
    request.untrimmed_len = packed[drafts.length_index(index)]
    for position in range(request.untrimmed_len):
        confidence = packed[first + position]
        words(request.history.span)[saved_confidence_index(request, position)] = confidence
        probability = calibrated(governor.calibration, confidence)
        packed[first + position] = round(probability * CONFIDENCE_SCALE)


@kernel
def _accumulate(governor: Governor, step: Step, index: int, request: Request) -> None:
    """Put a calibrated draft's cumulative probabilities in `governor.cumulative`."""
    packed, cumulative = words(step.packed_drafts.span), governor.cumulative
    first = drafts.confidence_index(step.batch, step.k, index)
    cumulative[0] = 1
    for position in range(request.untrimmed_len):
        probability = packed[first + position] / CONFIDENCE_SCALE
        cumulative[position + 1] = cumulative[draft_parent(request, position) + 1] * probability


@kernel
def _forecast(governor: Governor, step: Step, request: Request) -> None:
    """Learn from the draft that `_accumulate` has read, and offer the request's next one."""
    cumulative, outlook, depth = governor.cumulative, request.outlook, useful_depth(request, step.k)
    for position in range(request.untrimmed_len, step.k):
        cumulative[position + 1] = 0
    if outlook.bin != forecast.UNKNOWN and depth == step.k:
        taught = forecast.bin_at(governor.forecasts, outlook.bin)
        forecast.learn_draft(taught, cumulative, step.k, step.batch)
    if outlook.bin == forecast.FIRST_DRAFTS:
        outlook.planned_len = governor.forecasts.bins[forecast.FIRST_DRAFTS].length
    outlook.settled_len = outlook.planned_len = max(outlook.planned_len, governor.head_len)
    forecast.move_to_bin(outlook, cumulative, max(depth, 1))
    alike = forecast.bin_at(governor.forecasts, outlook.bin)
    alike.rows += depth == step.k
    for position in range(depth if depth < step.k else 0):
        offer(governor.offers, position, alike.cumulative[position], 1)


@kernel
def _make_plan(governor: Governor, step: Step, waited_ns: int) -> None:
    abilities, batch, share = governor.abilities, step.batch, mixed_share(governor)
    choice, mixed_choice = governor.choice, governor.mixed_choice
    if abilities.has_scheduler and abilities.is_ragged:  # It will know if the step has a prefill.
        choose(governor, batch, step.draft_len_max, 0.0, choice)
        choose(governor, batch, step.draft_len_max, 1.0, mixed_choice)
        surplus = (1 - share) * choice.surplus + share * mixed_choice.surplus
    else:
        choose(governor, batch, step.draft_len_max, share, choice)
        mixed_choice.width, surplus = choice.width, choice.surplus
    # One late step must not pass for the usual wait.
    wait_ns = governor.assumed_wait_ns or min(waited_ns, 2 * governor.wait_ns or _FIRST_WAIT_NS)
    governor.wait_ns += (wait_ns - governor.wait_ns) / (_AVERAGED_WAITS if governor.wait_ns else 1)
    governor.wait_ns = min(governor.wait_ns, 2 * wait_ns)  # Rests leave few steps to average.
    # These three are shares of what a step generates.
    tokens, (loss_ns, deviation_ns) = batch * (1 + governor.traffic.accepted), asking_ns(governor)
    surplus += batch * governor.traffic.merge_gain
    gain, loss = surplus / tokens, loss_ns * governor.tokens_per_ns / tokens
    doubt = deviation_ns * governor.tokens_per_ns / tokens
    rest_steps = _weigh_asking(governor, gain - loss + doubt, doubt)
    if _is_trial_due(governor, gain - loss, doubt):
        choice.width = 0
        rest_steps = max(rest_steps, abilities.loses_overlap * _TRIAL_REST_STEPS)
    step.plan.width, step.plan.rest_steps = choice.width, rest_steps
    is_counted_elsewhere = abilities.has_scheduler and not governor.head_len
    governor.rest_steps = 0 if is_counted_elsewhere else rest_steps
    governor.recent_width = max(governor.recent_width * _WIDTH_DECAY, choice.width)


@kernel
def _weigh_asking(governor: Governor, gain: float, doubt: float) -> int:
    """Return the length of a rest, if asking has lately cost more than the drafts have gained."""
    governor.net_gain += (gain - governor.net_gain) / _AVERAGED_STEPS
    governor.net_gain = max(governor.net_gain, -4 * _LOSS_MAX)  # A few good steps must undo it.
    # A loss of overlap shows only in a run of steps that ask, so a doubtful run is timed once.
    is_untimed = governor.asking_streak <= SETTLING_STEPS and gain + doubt > 0
    if gain >= 0 or is_untimed or governor.net_gain >= -_LOSS_MAX:
        return 0
    # Each rest ends in a few steps that ask, if their effect comes late.
    is_late = governor.abilities.runs_ahead or governor.abilities.loses_overlap
    steps = int(-gain * (1 + SETTLING_STEPS * is_late) / _LOSS_MAX)
    return min(max(steps, _REST_STEPS_MIN), _REST_STEPS_MAX)


@kernel
def _is_trial_due(governor: Governor, gain: float, doubt: float) -> bool:
    """Return whether to go without drafts for a moment, since only that shows their fixed cost."""
    loses_overlap = governor.abilities.loses_overlap
    was_plain = governor.asking_streak < 0 if loses_overlap else governor.plain_steps > 0
    governor.steps_since_plain = steps = 0 if was_plain else governor.steps_since_plain + 1
    gain = max(gain, governor.net_gain) if loses_overlap else gain  # A rest outlasts these drafts.
    loss = max(gain, _TRIAL_LOSS_MIN) * (_TRIAL_REST_STEPS if loses_overlap else 1)
    is_in_doubt = steps >= _DOUBTFUL_STEPS and doubt > max(gain / 2, _DOUBT_MIN)
    is_early = count_plain_samples(governor.costs) < _EARLY_TRIALS and steps >= _EARLY_TRIAL_STEPS
    is_due = is_early or is_in_doubt or steps * _TRIAL_SHARE >= loss
    governor.steps_since_plain *= not is_due
    return is_due


@kernel
def _apply_to_drafts(owner: Owner, step: Step) -> None:
    """Give each row the chosen part of its draft. A tree's nodes come likeliest first."""
    governor = owner.governor
    for index in range(step.batch):
        row = step.rows[index]
        request = owner.requests[row.handle & SLOT_MASK]
        _accumulate(governor, step, index, request)
        row.length = count_chosen(governor.choice, governor.cumulative, 1, request.untrimmed_len)
        if governor.abilities.has_scheduler:
            mixed_choice, count = governor.mixed_choice, request.untrimmed_len
            row.mixed_length = count_chosen(mixed_choice, governor.cumulative, 1, count)
            continue
        request.draft_len = row.length
        _shorten(step, index, request)
        if _pads(governor) and step.plan.width != RAGGED:
            _pad(step, index, request)


@kernel
def _apply_to_forecasts(owner: Owner, step: Step) -> None:
    governor = owner.governor
    first = forecast.bin_at(governor.forecasts, forecast.FIRST_DRAFTS)
    for number in range(forecast.BINS):
        alike = governor.forecasts.bins[number]
        if alike.rows or number == forecast.FIRST_DRAFTS:
            alike.length = count_chosen(governor.choice, alike.cumulative, 0, step.k)
            alike.mixed_length = count_chosen(governor.mixed_choice, alike.cumulative, 0, step.k)
    step.plan.first_len, step.plan.first_mixed_len = first.length, first.mixed_length
    for index in range(step.batch):
        row = step.rows[index]
        request = owner.requests[row.handle & SLOT_MASK]
        alike, depth = governor.forecasts.bins[request.outlook.bin], useful_depth(request, step.k)
        row.length, row.mixed_length = alike.length, alike.mixed_length
        if depth < step.k:
            row.length = count_chosen(governor.choice, alike.cumulative, 0, depth)
            row.mixed_length = count_chosen(governor.mixed_choice, alike.cumulative, 0, depth)
        is_mostly_mixed = mixed_share(governor) > 0.5
        request.outlook.planned_len = row.mixed_length if is_mostly_mixed else row.length


@kernel
def _pads(governor: Governor) -> bool:
    """Return whether the engine takes each draft's length from the draft itself."""
    return governor.abilities.is_ragged and not governor.abilities.has_scheduler


@kernel
def _shorten(step: Step, index: int, request: Request) -> None:
    packed = words(step.packed_drafts.span)
    for position in range(request.draft_len, packed[drafts.length_index(index)]):
        packed[drafts.token_index(step.batch, step.k, index) + position] = PADDING
        packed[drafts.confidence_index(step.batch, step.k, index) + position] = 0
        if request.wants_trees:
            packed[drafts.parent_offset_index(step.batch, step.k, index) + position] = 0
    packed[drafts.length_index(index)] = request.draft_len


@kernel
def _pad(step: Step, index: int, request: Request) -> None:
    """Fill a draft up to the plan's width with the history's last token, as vLLM's drafters do."""
    packed, last = words(step.packed_drafts.span), request.history.length - 1
    if last >= 0 and 0 <= words(request.history.span)[last] < request.vocab_size:
        first = drafts.token_index(step.batch, step.k, index)
        for position in range(request.draft_len, step.plan.width):
            packed[first + position] = words(request.history.span)[last]
        packed[drafts.length_index(index)] = step.plan.width
