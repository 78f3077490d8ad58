"""The course of one step: hand the rows to their lanes, then wait for the drafts."""

from typing import Final

from ngramd.shm.client.counting import count_step
from ngramd.shm.client.epochs import reset_lane, sync_lane
from ngramd.shm.client.receiving import receive_drafts, stop_awaiting
from ngramd.shm.client.sending import (
    ASK_TOKENS_MAX,
    add_to_backlog,
    send_asks,
    send_backlog,
    shares_cpu,
    unsent,
)
from ngramd.shm.client.state import IDLE, NO_ROW, PACKED_HEADER_WORDS, SUBMITTED, ClientState, Lane
from ngramd.shm.limits import PADDING, REQUESTS_MAX
from ngramd.shm.native.atomics import spin_hint
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import monotonic_ns
from ngramd.shm.native.memory import struct_at, words
from ngramd.shm.wire.doorbell import announce_nap, end_nap, note_cpu
from ngramd.shm.wire.lane import room
from ngramd.shm.wire.layout import Seat

SPIN_NS: Final = 200_000  # Longer than a sleeping worker takes to wake.
GIL_HOLD_NS_MAX: Final = 1_000_000


@kernel
def begin_step(state: ClientState) -> None:
    state.phase = SUBMITTED
    state.began_ns = 0
    state.rows_missed = 0
    state.rows_awaited = state.batch
    state.cpu = note_cpu(struct_at(Seat, state.block).doorbell)
    _link_rows(state)
    # A worker on our own core goes last: it may take the core before the others have their rows.
    deferred = 0
    for worker in range(state.workers):
        lane = state.lanes[worker]
        if lane.rows_awaited and shares_cpu(state, lane):
            deferred |= 1 << worker
        elif lane.rows_awaited or lane.is_behind:
            _start_lane(state, worker)
    for worker in range(state.workers if deferred else 0):
        if deferred >> worker & 1:
            _start_lane(state, worker)
    _clear_drafts(state)  # Last, because the workers are busy by now.


@kernel
def await_drafts(state: ClientState) -> bool:
    """Spin until the step is over, or return False for the caller to sleep `state.nap_ns`."""
    doorbell = struct_at(Seat, state.block).doorbell
    if state.nap_ns:
        end_nap(doorbell)
        state.cpu = note_cpu(doorbell)
        state.nap_ns = 0
    began_ns = progress_ns = monotonic_ns()
    if state.began_ns == 0:
        state.began_ns = began_ns - state.submit_ns
        state.deadline_ns = state.began_ns + state.wait_ns_max
    is_nap_announced = False
    while True:
        progressed = False
        for worker in range(state.workers):
            if state.lanes[worker].rows_awaited:
                progressed |= _advance_lane(state, worker)
        if state.rows_awaited == 0:
            break
        now_ns = monotonic_ns()
        if now_ns >= state.deadline_ns:
            break
        if is_nap_announced:
            if not progressed:
                state.nap_ns = state.deadline_ns - now_ns
                return False
            end_nap(doorbell)
            is_nap_announced = False
        if progressed:
            progress_ns = now_ns
            if now_ns - began_ns > GIL_HOLD_NS_MAX:
                return False
        elif now_ns - progress_ns > SPIN_NS or _holds_a_workers_cpu(state):
            state.nap_ticket = announce_nap(doorbell)
            is_nap_announced = True
        else:
            spin_hint()
    if is_nap_announced:
        end_nap(doorbell)
    return True


@kernel
def end_step(state: ClientState) -> None:
    for worker in range(state.workers):
        lane = state.lanes[worker]
        if lane.rows_awaited:
            _give_up_on(state, lane)
        if lane.backlog_start < lane.backlog_stop:
            send_backlog(state, worker)
    count_step(state, monotonic_ns() - state.began_ns)
    state.phase = IDLE


@kernel
def _start_lane(state: ClientState, worker: int) -> None:
    _advance_lane(state, worker)
    if state.lanes[worker].is_behind and not state.is_patient:
        _give_up_on(state, state.lanes[worker])


@kernel
def _link_rows(state: ClientState) -> None:
    """Chain each lane's rows. Those with much to send go last, where they delay no other."""
    for worker in range(state.workers):
        state.lanes[worker].first_row = NO_ROW
    for index in range(state.batch - 1, -1, -1):
        row = state.rows[index]
        lane = state.lanes[row.worker]
        row.awaited = True
        lane.rows_awaited += 1
        if lane.first_row == NO_ROW:
            row.next_row = NO_ROW
            lane.first_row = lane.last_row = index
        elif unsent(state.requests[row.handle & (REQUESTS_MAX - 1)]) > ASK_TOKENS_MAX:
            row.next_row = NO_ROW
            state.rows[lane.last_row].next_row = index
            lane.last_row = index
        else:
            row.next_row = lane.first_row
            lane.first_row = index
        lane.unasked_row = lane.first_row


@kernel
def _clear_drafts(state: ClientState) -> None:
    packed = words(state.packed_drafts.span)
    packed[0] = state.batch
    packed[1] = state.k
    first_token = PACKED_HEADER_WORDS + state.batch
    first_confidence = first_token + state.batch * state.k
    state.packed_drafts.length = first_confidence + state.has_confidences * state.batch * state.k
    packed[PACKED_HEADER_WORDS:first_token] = 0
    packed[first_token:first_confidence] = PADDING
    packed[first_confidence : state.packed_drafts.length] = 0


@kernel
def _advance_lane(state: ClientState, worker: int) -> bool:
    """Receive and send what can be, and return whether anything moved."""
    lane = state.lanes[worker]
    port = lane.port
    before = port.read + port.written
    if not sync_lane(state, lane):
        return False
    if port.read < port.read_limit and not receive_drafts(state, worker):
        reset_lane(state, lane)
        return False
    if lane.is_behind and lane.asks_in_flight == 0 and room(port) == port.outgoing.size:
        lane.is_behind = False
    if lane.rows_awaited and lane.unasked_row != NO_ROW and not lane.is_behind:
        send_asks(state, lane)
    return port.read + port.written != before


@kernel
def _give_up_on(state: ClientState, lane: Lane) -> None:
    lane.is_behind = True
    state.rows_missed += lane.rows_awaited
    index = lane.first_row
    while index != NO_ROW:
        row = state.rows[index]
        if row.awaited:
            stop_awaiting(state, row)
            add_to_backlog(lane, row.handle & (REQUESTS_MAX - 1))
        index = row.next_row


@kernel
def _holds_a_workers_cpu(state: ClientState) -> bool:
    found = False
    for worker in range(state.workers):
        lane = state.lanes[worker]
        found |= lane.rows_awaited > 0 and shares_cpu(state, lane)
    return found
