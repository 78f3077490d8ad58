"""The owner of a client's state: it drains the queue of calls, and sees each step to its end.

Nothing here touches a Python object, allocates one or raises, so it can run on any thread, without
the GIL, and no interrupt can leave it half done.
"""

import ctypes
from typing import Final

from ngramd.shm.client.counters import find_tally, name_request, tally_step
from ngramd.shm.client.drafts import clear_drafts, length_place
from ngramd.shm.client.exchange import (
    ASK_TOKENS_MAX,
    advance_lane,
    drop_rows,
    send_backlog,
    shares_cpu,
    step_of,
    sync_lane,
    unsent,
    widen,
)
from ngramd.shm.client.governor.policy import govern_drafts, judge_guess, plan_step
from ngramd.shm.client.histories import carry_on, count_accepted, extend_history, release_buffers
from ngramd.shm.client.pacing import (
    LOAD_BEFORE_SPILL,
    ROWS_ALWAYS_ASKED,
    first_in_turn,
    learn_paces,
    place,
)
from ngramd.shm.client.responses import drop_partings, has_partings, owe_again, part, tend_partings
from ngramd.shm.client.state import (
    ATTACH_CALL,
    CALLS_MAX,
    CLOSE_CALL,
    ERRAND_CALL,
    FINISH_CALL,
    GREET_CALL,
    NO_ROW,
    OPEN_CALL,
    PART_CALL,
    PIECE_CALL,
    SLOT_MASK,
    STEP_CALL,
    TEND_CALL,
    TRIMS,
    WAS_LATE,
    Lane,
    Owner,
    Queue,
    Request,
    Row,
    Seating,
    Step,
)
from ngramd.shm.client.upload import send_pieces, take_piece
from ngramd.shm.limits import WORKERS_MAX
from ngramd.shm.native.arithmetic import highest_bit
from ngramd.shm.native.atomics import exchange, load_acquire, spin_hint, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import free, is_locked_elsewhere, monotonic_ns
from ngramd.shm.native.memory import (
    address_of,
    clear,
    copy_bytes,
    prefetch,
    struct_at,
    word_address,
    words,
)
from ngramd.shm.native.token_buffer import release
from ngramd.shm.wire.doorbell import announce_nap, end_nap, note_cpu, sleep
from ngramd.shm.wire.lane import Port, peer_delays
from ngramd.shm.wire.latency import BUCKETS, BUCKETS_PER_DOUBLING, FIRST_POWER
from ngramd.shm.wire.layout import SUPERVISOR_LOCK_BYTE, Seat, Tallies

# How `drain` waits for a step's drafts.
NO_WAIT: Final = 0
SPIN: Final = 1  # For as long as they keep coming, which suits a thread that holds the GIL.
SLEEP: Final = 2

_SPIN_NS: Final = 200_000  # With no progress. Longer than a sleeping worker takes to wake.
# `drain` returns after this long, for Python to run other threads and its signal handlers.
_SPIN_NS_MAX: Final = 1_000_000
_SLEEP_NS_MAX: Final = 50_000_000

_PREFETCHED_BATCH_MIN: Final = 8

_REQUEST_BYTES: Final = ctypes.sizeof(Request)
_LANE_BYTES: Final = ctypes.sizeof(Lane)
_PORT_BYTES: Final = ctypes.sizeof(Port)


@kernel
def is_full(queue: Queue) -> bool:
    # Acquire, paired with the release in `drain`: a call is not written over before it is read.
    return bool(queue.pushed - load_acquire(queue, "done") == CALLS_MAX)


@kernel
def push(queue: Queue, kind: int, argument: int) -> None:
    """Only the caller may, and only if the queue is not full."""
    call = queue.calls[queue.pushed & (CALLS_MAX - 1)]
    call.kind, call.argument = kind, argument
    # Release, paired with the acquire in `drain`: the owner sees all that the call points to.
    store_release(queue, "pushed", queue.pushed + 1)


@kernel
def drain(owner: Owner, queue: Queue, waiting: int) -> None:
    """Carry out the calls in order, unless another thread is doing so.

    When waiting, it ends each step before it goes on, so a finish follows its request's last step.
    """
    if exchange(owner, "is_taken", 1):
        return
    while waiting == NO_WAIT or not owner.is_stepping or await_drafts(owner, waiting):
        if queue.done == load_acquire(queue, "pushed"):
            break
        is_errand = queue.calls[queue.done & (CALLS_MAX - 1)].kind == ERRAND_CALL
        if is_errand and queue.done >= load_acquire(queue, "passed"):
            break
        carry_out_next(owner, queue)
    if owner.wants_tending and not (owner.is_closed or owner.is_stepping):
        owner.wants_tending = False
        _tend_partings(owner)
    # Release, paired with the exchange above: the next owner sees all that this one did.
    store_release(owner, "is_taken", 0)


@kernel
def carry_out_next(owner: Owner, queue: Queue) -> None:
    """An errand that gets here was not run in its time, and is passed over."""
    call = queue.calls[queue.done & (CALLS_MAX - 1)]
    _carry_out(owner, call.kind, call.argument)
    store_release(queue, "done", queue.done + 1)


@kernel
def latency_bucket(latency_ns: int) -> int:
    """The inverse of `bucket_limit_ns`."""
    latency_ns = max(latency_ns, 1 << FIRST_POWER)
    power = highest_bit(latency_ns)
    quarter = (latency_ns * BUCKETS_PER_DOUBLING >> power) - BUCKETS_PER_DOUBLING
    return min((power - FIRST_POWER) * BUCKETS_PER_DOUBLING + quarter, BUCKETS - 1)


@kernel
def _carry_out(owner: Owner, kind: int, argument: int) -> None:
    if kind == STEP_CALL:
        begin_step(owner, argument)
    elif kind == OPEN_CALL:
        _open(owner, argument)
    elif kind == FINISH_CALL:
        _finish(owner, argument & SLOT_MASK)
    elif kind == PIECE_CALL:
        take_piece(owner, argument)
    elif kind == TEND_CALL:
        owner.governor.ended_ns = 0
        _send_owed(owner)
    elif kind == GREET_CALL:
        owner.open_lanes = 0
        for worker in range(owner.workers):
            owner.open_lanes += sync_lane(owner, owner.lanes[worker])
    else:  # None of the rest lets a step go on.
        if owner.is_stepping:
            _end_step(owner)
        if kind == ATTACH_CALL:
            _attach(owner, struct_at(Seating, argument))
        elif kind == PART_CALL:
            _part_all(owner)
        elif kind == CLOSE_CALL:
            _close(owner, struct_at(Step, argument))


@kernel
def _open(owner: Owner, address: int) -> None:
    """Or resume the request that has the same handle."""
    opened = struct_at(Request, address)
    slot = opened.handle & SLOT_MASK
    request = owner.requests[slot]
    if request.handle and carry_on(request, opened):
        release_buffers(opened)
    else:
        if request.handle:
            _finish(owner, slot)
        copy_bytes(address_of(request), address, _REQUEST_BYTES)
        owner.slots_used = max(owner.slots_used, slot + 1)
        place(owner, request)
        name_request(owner, request)
    free(address)
    widen(owner.lanes[request.worker].backlog, slot)
    send_backlog(owner, request.worker)


@kernel
def _finish(owner: Owner, slot: int) -> None:
    request = owner.requests[slot]
    lane, is_ended = owner.lanes[request.worker], request.epoch == 0
    if request.shares and request.history.length > request.prompt_len and not request.is_refused:
        is_ended |= part(owner, request, slot, sync_lane(owner, lane))
        if lane.is_open:
            tend_partings(owner, request.worker)
    request.handle = 0
    release_buffers(request)
    lane.load -= request.load
    if not is_ended:
        owner.finishes_owed[slot] |= 1 << request.worker
    widen(lane.backlog, slot)
    send_backlog(owner, request.worker)


@kernel
def _part_all(owner: Owner) -> None:
    for slot in range(owner.slots_used):
        if owner.requests[slot].handle and owner.requests[slot].shares:
            _finish(owner, slot)


@kernel
def _tend_partings(owner: Owner) -> None:
    for worker in range(owner.workers if owner.parted_words else 0):
        if has_partings(owner, worker) and sync_lane(owner, owner.lanes[worker]):
            tend_partings(owner, worker)


@kernel
def _attach(owner: Owner, seating: Seating) -> None:
    owner.seat, owner.lock_fd = seating.seat, seating.lock_fd
    owner.workers, owner.first_worker = seating.workers, seating.first_worker
    engines, seat = struct_at(Tallies, seating.engines), struct_at(Seat, owner.seat)
    engine = find_tally(engines, address_of(seating.engine_name.words))
    owner.engine, owner.namespaces = address_of(engines.items[engine]), seating.namespaces
    seat.engine, seat.last_pid = engine, seat.pid
    store_release(seat, "attaches", seat.attaches + 1)
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        clear(address_of(lane), _LANE_BYTES)
        copy_bytes(address_of(lane.port), address_of(seating.ports[worker]), _PORT_BYTES)
        lane.worker = worker
    for worker in range(WORKERS_MAX):
        owe_again(owner, worker, worker % owner.workers)
    for slot in range(owner.slots_used):
        request = owner.requests[slot]
        request.epoch = owner.finishes_owed[slot] = 0
        if request.handle:
            place(owner, request)
            name_request(owner, request)


@kernel
def _close(owner: Owner, step: Step) -> None:
    for slot in range(owner.slots_used):
        release_buffers(owner.requests[slot])
    drop_partings(owner)
    release(step.new_tokens)
    release(step.packed_drafts)
    owner.is_closed = True


@kernel
def begin_step(owner: Owner, address: int) -> None:
    """Hand the rows to their lanes."""
    owner.step, owner.is_stepping = address, True
    owner.progress_ns = owner.rows_awaited = owner.accepted_tokens = owner.load = 0
    step = step_of(owner)
    owner.began_ns = step.called_ns
    step.rows_missed = step.rows_hurried = step.rows_shed = step.rows_refused = 0
    step.late_workers = step.workers_wanted = step.floor = 0
    step.asked_k = step.k
    owner.cpu = note_cpu(struct_at(Seat, owner.seat).doorbell)
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        lane.first_row = NO_ROW
        lane.rows_asked = lane.load_asked = lane.load_unasked = lane.done_ns = 0
    if step.batch >= _PREFETCHED_BATCH_MIN:
        _prefetch_histories(owner, step)
    if owner.governor.mode:
        _consult_governor(owner, step)
    asks = step.asked_k > 0 or owner.patience.asks_for_nothing
    index = first_in_turn(step) if step.batch > ROWS_ALWAYS_ASKED else 0
    for _ in range(step.batch):
        index = (index or step.batch) - 1
        row = step.rows[index]
        request = owner.requests[row.handle & SLOT_MASK]
        row.worker, row.asked_epoch, row.accepted, row.fate = request.worker, 0, 0, 0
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
    # Last, because the workers are busy by now.
    clear_drafts(step.packed_drafts, step.batch, step.k, step.sections)
    owner.spent_ns = monotonic_ns() - step.called_ns


@kernel
def _prefetch_histories(owner: Owner, step: Step) -> None:
    """A loop with no branches has many cache misses under way at once."""
    for index in range(step.batch):
        request = owner.requests[step.rows[index].handle & SLOT_MASK]
        prefetch(word_address(words(request.history.span), request.history.length))
        prefetch(address_of(request.terms))


@kernel
def _consult_governor(owner: Owner, step: Step) -> None:
    for index in range(step.batch):
        row = step.rows[index]
        request = owner.requests[row.handle & SLOT_MASK]
        judge_guess(owner.governor, step, row, request)
    if owner.governor.mode == TRIMS and step.k and step.batch:
        plan_step(owner.governor, step)


@kernel
def _append_tokens(owner: Owner, step: Step, row: Row, request: Request) -> bool:
    if request.is_refused:
        return False
    tokens, first, count = words(step.new_tokens.span), row.first_token, row.token_count
    row.accepted = count_accepted(request, tokens, first, count)
    owner.accepted_tokens += row.accepted
    request.is_refused = not extend_history(request, tokens, first, count, step.k)
    step.rows_refused += request.is_refused
    return not request.is_refused


@kernel
def _link_row(owner: Owner, step: Step, index: int, request: Request) -> None:
    """First in its lane's chain. One with much to send goes last, where it delays no other."""
    row, lane = step.rows[index], owner.lanes[request.worker]
    owner.rows_awaited += 1
    lane.rows_awaited += 1
    owner.load += request.load
    lane.load_unasked += request.load
    # While rows are shed, the last are never reached.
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
    if owner.lanes[worker].is_behind and not owner.patience.is_endless:
        _give_up_on(owner, owner.lanes[worker])


@kernel
def await_drafts(owner: Owner, waiting: int) -> bool:
    """Return whether the step is over."""
    doorbell = struct_at(Seat, owner.seat).doorbell
    now_ns = monotonic_ns()
    if owner.progress_ns == 0:
        owner.began_ns, owner.progress_ns = now_ns - owner.spent_ns, now_ns
    deadline_ns = owner.began_ns + owner.patience.wait_ns_max
    return_ns = now_ns + (_SLEEP_NS_MAX if waiting == SLEEP else _SPIN_NS_MAX)
    is_nap_announced, ticket = False, 0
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
        if is_nap_announced:
            if not (progressed or is_over) and now_ns < return_ns:
                sleep(doorbell, ticket, min(deadline_ns, return_ns) - now_ns)
                owner.cpu = note_cpu(doorbell)
                _find_stuck_lanes(owner)
            end_nap(doorbell)
            is_nap_announced = False
        elif not (progressed or is_over):
            if now_ns - owner.progress_ns <= _SPIN_NS and not _holds_a_workers_cpu(owner):
                spin_hint()
            elif _waits_for_nobody(owner, now_ns):
                is_over = True
            elif waiting == SLEEP and now_ns < return_ns:
                ticket, is_nap_announced = announce_nap(doorbell), True
                continue
            else:
                return False
        if is_over:
            _end_step(owner)
        if is_over or now_ns >= return_ns:
            return is_over


@kernel
def _waits_for_nobody(owner: Owner, now_ns: int) -> bool:
    is_due = owner.patience.is_endless and now_ns - owner.progress_ns > _SPIN_NS
    return is_due and not is_locked_elsewhere(owner.lock_fd, SUPERVISOR_LOCK_BYTE)


@kernel
def _holds_a_workers_cpu(owner: Owner) -> bool:
    found = False
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        found |= lane.rows_awaited > 0 and shares_cpu(owner, lane)
    return found


@kernel
def _end_step(owner: Owner) -> None:
    step = step_of(owner)
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        if lane.rows_awaited:
            step.late_workers |= 1 << worker
            _give_up_on(owner, lane)
    _send_owed(owner)
    if owner.governor.mode and step.k and step.batch:
        govern_drafts(owner, step)
    if owner.load > LOAD_BEFORE_SPILL and step.k:
        learn_paces(owner, step)
    if step.rows_missed:
        _find_stuck_lanes(owner)
    _count_step(owner, step)
    owner.is_stepping = False
    # Release, paired with the acquire in `calls._await_step`: the caller sees the drafts.
    store_release(step, "is_over", 1)


@kernel
def _send_owed(owner: Owner) -> None:
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        if lane.backlog.start < lane.backlog.stop:
            send_backlog(owner, worker)
        if lane.owed_pieces.start < lane.owed_pieces.stop:
            send_pieces(owner, worker)
    _tend_partings(owner)


@kernel
def _give_up_on(owner: Owner, lane: Lane) -> None:
    if not lane.is_behind:
        lane.is_behind, lane.behind_until = True, lane.port.written
    step_of(owner).rows_missed += drop_rows(owner, lane, lane.first_row, WAS_LATE)


@kernel
def _find_stuck_lanes(owner: Owner) -> None:
    """Whatever was written over a lane, a new epoch mends it. Call while drafts are late."""
    now_ns = monotonic_ns()
    if now_ns < owner.next_stuck_check_ns:
        return
    owner.next_stuck_check_ns = now_ns + owner.patience.stuck_ns
    for worker in range(owner.workers):
        lane = owner.lanes[worker]
        motion = 0
        if lane.is_behind or lane.rows_awaited:
            motion = lane.epoch + lane.port.read + lane.port.written + peer_delays(lane.port)
            lane.is_stuck = motion == lane.motion
        lane.motion = motion


@kernel
def _count_step(owner: Owner, step: Step) -> None:
    """Into the segment, for `ngramd status` and the metrics."""
    seat, packed = struct_at(Seat, owner.seat), words(step.packed_drafts.span)
    hits = drafted_tokens = 0
    for row in range(step.batch):
        length = packed[length_place(row)]
        hits += length > 0
        drafted_tokens += length
    traffic = seat.traffic
    traffic.steps += 1
    traffic.accepted_tokens += owner.accepted_tokens
    if step.k:
        traffic.hits += hits
        traffic.misses += step.batch - hits - step.rows_missed - step.rows_shed
        traffic.timeouts += step.rows_missed + step.rows_shed
        traffic.hurried += step.rows_hurried
        traffic.shed += step.rows_shed
        traffic.drafted_tokens += drafted_tokens
    seat.latency_sum_ns += owner.spent_ns
    seat.latency_buckets[latency_bucket(owner.spent_ns)] += 1
    tally_step(owner, step, drafted_tokens)
