"""Run one step: give its rows to their lanes, wait for the drafts, and end it at the deadline."""

from typing import Final

from ngramd.shm.client import pacing
from ngramd.shm.client.counters import count_step
from ngramd.shm.client.drafts import clear_drafts
from ngramd.shm.client.exchange import advance_lane, give_up_on, step_of
from ngramd.shm.client.governor.learning import learn_from_step, score_last_draft
from ngramd.shm.client.governor.policy import govern_drafts, limit_asking
from ngramd.shm.client.histories import count_accepted, extend_history
from ngramd.shm.client.hybrid import settle_row
from ngramd.shm.client.lanes import shares_cpu, widen
from ngramd.shm.client.shadow import ask_in_shadow
from ngramd.shm.client.state import NO_ROW, SLOT_MASK, Owner, Request, Row, Step
from ngramd.shm.client.switch import plan_by_switch, read_switch
from ngramd.shm.client.upload import ASK_TOKENS_MAX, send_pending, unsent
from ngramd.shm.limits import ON, SHADOW
from ngramd.shm.native.atomics import spin_hint, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import is_locked_elsewhere, monotonic_ns
from ngramd.shm.native.memory import address_of, prefetch, struct_at, word_address, words
from ngramd.shm.wire.doorbell import announce_sleep, end_sleep, note_cpu, sleep
from ngramd.shm.wire.lane import peer_delays
from ngramd.shm.wire.layout import SUPERVISOR_LOCK_BYTE, ClientSlot

# How `call_queue.drain` waits for a step's drafts.
NO_WAIT: Final = 0
SPIN: Final = 1  # Spin for as long as replies keep coming, which suits a thread with the GIL.
SLEEP: Final = 2

_SPIN_NS: Final = 200_000  # The longest spin with no progress. A sleeping worker wakes sooner.
# `drain` returns after this long, for Python to run other threads and its signal handlers.
_SPIN_NS_MAX: Final = 1_000_000
_SLEEP_NS_MAX: Final = 50_000_000

_PREFETCHED_BATCH_MIN: Final = 8


@kernel
def begin_step(owner: Owner, address: int) -> None:
    """Append each row's new tokens to its history, and hand the rows to their lanes."""
    owner.step, owner.is_stepping = address, True
    owner.progress_ns = owner.rows_awaited = owner.accepted_tokens = owner.load = 0
    step = step_of(owner)
    owner.began_ns = step.called_ns
    step.rows_missed = step.rows_hurried = step.rows_shed = step.rows_refused = 0
    step.late_workers = step.workers_wanted = step.confidence_min = 0
    read_switch(owner, step)
    owner.cpu = note_cpu(struct_at(ClientSlot, owner.client_slot).doorbell)
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        lane.first_row = NO_ROW
        lane.rows_asked = lane.load_asked = lane.load_unasked = lane.done_ns = 0
    if step.batch >= _PREFETCHED_BATCH_MIN:
        _prefetch_histories(owner, step)
    if owner.governor.is_on:
        _consult_governor(owner, step)
    asks = step.asked_k > 0 or (owner.wait_policy.waits_at_zero_k and owner.switch.mode == ON)
    index = pacing.first_row_of(step) if step.batch > pacing.ROWS_ALWAYS_ASKED else 0
    for _ in range(step.batch):
        index = (index or step.batch) - 1
        row = step.rows[index]
        request = owner.requests[row.handle & SLOT_MASK]
        row.worker, row.asked_epoch, row.accepted, row.drop_reason = request.worker, 0, 0, 0
        row.head_accepted, row.head_alone = 0, 0
        row.is_awaited = _append_tokens(owner, step, row, request)
        if row.is_awaited and asks:
            _link_row(owner, step, index, request)
        elif row.is_awaited:
            row.is_awaited = False
            widen(owner.lanes[request.worker].backlog, row.handle & SLOT_MASK)
    # A worker on our own core goes last: it may take the core before the others have their rows.
    deferred = 0
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        if lane.rows_awaited and shares_cpu(owner, lane):
            deferred |= 1 << worker
        elif lane.rows_awaited or lane.is_behind:
            _start_lane(owner, worker)
    for worker in range(owner.workers if deferred else 0):
        if deferred >> worker & 1:
            _start_lane(owner, worker)
    # These come last, so that they overlap with the workers' drafting.
    clear_drafts(step.packed_drafts, step.batch, step.k, step.sections)
    if owner.switch.mode == SHADOW:
        _run_shadow(owner, step)
    owner.governor.speedup.is_counted = False
    if owner.governor.is_on and step.batch:
        learn_from_step(owner, step)
    owner.spent_ns = monotonic_ns() - step.called_ns


@kernel
def _run_shadow(owner: Owner, step: Step) -> None:
    owner.shadow.k = max(owner.shadow.k, step.k)
    for worker in range(owner.workers):
        if owner.lanes[worker].load:
            advance_lane(owner, worker)
            ask_in_shadow(owner, step, owner.lanes[worker])


@kernel
def _prefetch_histories(owner: Owner, step: Step) -> None:
    """Prefetch in a loop with no branches, so that many cache misses overlap."""
    for index in range(step.batch):
        request = owner.requests[step.rows[index].handle & SLOT_MASK]
        prefetch(word_address(words(request.history.span), request.history.length))
        prefetch(address_of(request.encoded_options))


@kernel
def _consult_governor(owner: Owner, step: Step) -> None:
    for index in range(step.batch):
        row = step.rows[index]
        request = owner.requests[row.handle & SLOT_MASK]
        score_last_draft(owner.governor, step, row, request)
        if owner.governor.abilities.has_scheduler and not owner.has_head:
            row.verified = request.draft_len = min(request.draft_len, row.verified)
    if step.batch:
        limit_asking(owner.governor, step)


@kernel
def _append_tokens(owner: Owner, step: Step, row: Row, request: Request) -> bool:
    if request.is_refused:
        return False
    tokens, first, count = words(step.new_tokens.span), row.first_token, row.token_count
    if owner.has_head:
        settle_row(owner, step, row, request)
    else:
        row.accepted = count_accepted(request, tokens, first, count)
    owner.accepted_tokens += row.accepted
    request.is_refused = not extend_history(request, tokens, first, count, step.k)
    step.rows_refused += request.is_refused
    return not request.is_refused


@kernel
def _link_row(owner: Owner, step: Step, index: int, request: Request) -> None:
    """Put a row first in its lane's list, or last if its unsent tokens would delay the others."""
    row, lane = step.rows[index], owner.lanes[request.worker]
    owner.rows_awaited += 1
    lane.rows_awaited += 1
    owner.load += request.load
    lane.load_unasked += request.load
    # Under overload the last rows are shed, so only one that fills a whole ring goes there.
    light_len_max = lane.port.outgoing.size if owner.overloaded_steps else ASK_TOKENS_MAX
    if lane.first_row == NO_ROW:
        row.next_row = NO_ROW
        lane.first_row = lane.last_row = index
    elif unsent(request) > light_len_max:
        row.next_row = NO_ROW
        step.rows[lane.last_row].next_row = index
        lane.last_row = index
    else:
        row.next_row = lane.first_row
        lane.first_row = index
    lane.unasked_row = lane.first_row


@kernel
def _start_lane(owner: Owner, worker: int) -> None:
    advance_lane(owner, worker)
    if owner.lanes[worker].is_behind and not owner.wait_policy.is_blocking:
        give_up_on(owner, owner.lanes[worker])


@kernel
def await_drafts(owner: Owner, waiting: int) -> bool:
    """Collect replies for a bounded time, and return whether the step is over."""
    doorbell = struct_at(ClientSlot, owner.client_slot).doorbell
    now_ns = monotonic_ns()
    if owner.progress_ns == 0:
        owner.began_ns, owner.progress_ns = now_ns - owner.spent_ns, now_ns
    deadline_ns = owner.began_ns + owner.wait_policy.wait_ns_max
    return_ns = now_ns + (_SLEEP_NS_MAX if waiting == SLEEP else _SPIN_NS_MAX)
    is_sleep_announced, wakeups_seen = False, 0
    while True:
        progressed = False
        for worker in range(owner.workers):
            if owner.lanes[worker].rows_awaited:
                progressed |= advance_lane(owner, worker)
        now_ns = monotonic_ns()
        owner.spent_ns = now_ns - owner.began_ns
        is_over = owner.rows_awaited == 0 or now_ns >= deadline_ns
        if progressed:
            owner.progress_ns = now_ns
        if is_sleep_announced:
            if not (progressed or is_over) and now_ns < return_ns:
                sleep(doorbell, wakeups_seen, min(deadline_ns, return_ns) - now_ns)
                owner.cpu = note_cpu(doorbell)
                _find_stuck_lanes(owner)
            end_sleep(doorbell)
            is_sleep_announced = False
        elif not (progressed or is_over):
            if now_ns - owner.progress_ns <= _SPIN_NS and not _shares_an_awaited_cpu(owner):
                spin_hint()
            elif _is_daemon_gone(owner, now_ns):
                is_over = True
            elif waiting == SLEEP and now_ns < return_ns:
                wakeups_seen, is_sleep_announced = announce_sleep(doorbell), True
                continue
            else:
                return False
        if is_over:
            end_step(owner)
        if is_over or now_ns >= return_ns:
            return is_over


@kernel
def _is_daemon_gone(owner: Owner, now_ns: int) -> bool:
    """Return whether a blocking client, which has no deadline to end its wait, should give up."""
    is_due = owner.wait_policy.is_blocking and now_ns - owner.progress_ns > _SPIN_NS
    return is_due and not is_locked_elsewhere(owner.lock_fd, SUPERVISOR_LOCK_BYTE)


@kernel
def _shares_an_awaited_cpu(owner: Owner) -> bool:
    found = False
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        found |= lane.rows_awaited > 0 and shares_cpu(owner, lane)
    return found


@kernel
def end_step(owner: Owner) -> None:
    step = step_of(owner)
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        if lane.rows_awaited:
            step.late_workers |= 1 << worker
            give_up_on(owner, lane)
    send_pending(owner)
    if owner.governor.is_on and step.batch:
        govern_drafts(owner, step)
    if owner.governor.is_on:
        step.shape.reports = 0
    plan_by_switch(owner, step)
    if owner.load > pacing.LOAD_BEFORE_SPILL and step.k:
        pacing.learn_paces(owner, step)
    if step.rows_missed:
        _find_stuck_lanes(owner)
    count_step(owner, step)
    owner.is_stepping = False
    # Release, paired with the acquire in `calls._await_step`: the caller sees the drafts.
    store_release(step, "is_over", 1)


@kernel
def _find_stuck_lanes(owner: Owner) -> None:
    """Mark stalled lanes for a reset, which repairs any corruption. Call while drafts are late."""
    now_ns = monotonic_ns()
    if now_ns < owner.next_stuck_check_ns:
        return
    owner.next_stuck_check_ns = now_ns + owner.wait_policy.stuck_ns
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        motion = 0
        if lane.is_behind or lane.rows_awaited:
            motion = lane.epoch + lane.port.read + lane.port.written + peer_delays(lane.port)
            lane.is_stuck = motion == lane.motion
        lane.motion = motion
