"""Write a client's records. What a full ring won't take stays in the history for later."""

from typing import Final

from ngramd.shm.client.epochs import sync_lane
from ngramd.shm.client.receiving import stop_awaiting
from ngramd.shm.client.state import NO_ROW, ClientState, Lane, Request
from ngramd.shm.limits import REQUESTS_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import words
from ngramd.shm.wire.lane import Port, peer_cpu, publish, put, put_all, room, wake_peer
from ngramd.shm.wire.records import (
    APPEND,
    APPEND_WORDS,
    ASK,
    ASK_WORDS,
    FINISH,
    FINISH_WORDS,
    OPEN_NGRAM,
    OPEN_NGRAM_WORDS,
    OPEN_SUFFIX,
    OPEN_SUFFIX_WORDS,
    RECORDS_PER_PUBLISH,
    STEP_MASK,
    put_header,
    scored_draft_words,
)

ASK_TOKENS_MAX: Final = 128  # More go ahead of the ASK, in chunks.
_CHUNKS_PER_RING: Final = 4  # The worker empties one while we fill the next.


@kernel
def send_asks(state: ClientState, lane: Lane) -> None:
    """Ask for as many of the step's drafts as both rings have room for."""
    port = lane.port
    written = port.written
    # On another core the worker can start on the first rows. On ours it would only interrupt.
    is_parallel = not shares_cpu(state, lane)
    # Every reply has its room beforehand, so a worker never waits for a client.
    asks_max = port.incoming.size // scored_draft_words(state.k)
    asks = 0
    while lane.unasked_row != NO_ROW and lane.asks_in_flight < asks_max:
        row = state.rows[lane.unasked_row]
        slot = row.handle & (REQUESTS_MAX - 1)
        request = state.requests[slot]
        if row.awaited and request.handle != row.handle:  # Finished since `submit`.
            stop_awaiting(state, row)
        if row.awaited:
            is_far_ahead = request.epoch != lane.epoch or unsent(request) > ASK_TOKENS_MAX
            if is_far_ahead and not _send_history(state, lane, slot):
                break
            count = unsent(request)
            if room(port) < ASK_WORDS + count:
                break
            put_header(port, ASK, ASK_WORDS + count)
            put(port, slot)
            put(port, state.step & STEP_MASK)
            put(port, lane.unasked_row)
            put(port, state.k)
            put_all(port, words(request.history.span), request.sent, count)
            request.sent += count
            lane.asks_in_flight += 1
            asks += 1
            if asks % RECORDS_PER_PUBLISH == 1 and is_parallel:
                publish(port)
                if asks == 1:
                    wake_peer(port)
        lane.unasked_row = row.next_row
    if port.written != written:
        publish(port)
        wake_peer(port)


@kernel
def shares_cpu(state: ClientState, lane: Lane) -> bool:
    return peer_cpu(lane.port) == state.cpu


@kernel
def add_to_backlog(lane: Lane, slot: int) -> None:
    if lane.backlog_start >= lane.backlog_stop:
        lane.backlog_start = slot
        lane.backlog_stop = slot + 1
    else:
        lane.backlog_start = min(lane.backlog_start, slot)
        lane.backlog_stop = max(lane.backlog_stop, slot + 1)


@kernel
def send_backlog(state: ClientState, worker: int) -> None:
    """Send at most one ring's worth of what no step is waiting for."""
    lane = state.lanes[worker]
    if lane.backlog_start >= lane.backlog_stop or not sync_lane(state, lane) or lane.is_behind:
        return
    written = lane.port.written
    while lane.backlog_start < lane.backlog_stop:
        slot = lane.backlog_start
        request = state.requests[slot]
        if request.finish_owed >> worker & 1:
            if room(lane.port) < FINISH_WORDS:
                break
            put_header(lane.port, FINISH, FINISH_WORDS)
            put(lane.port, slot)
            request.finish_owed &= ~(1 << worker)
        if request.handle and request.worker == worker and not _send_history(state, lane, slot):
            break
        lane.backlog_start += 1
    if lane.port.written != written:
        publish(lane.port)
        wake_peer(lane.port)


@kernel
def unsent(request: Request) -> int:
    return request.history.length - request.sent


@kernel
def _send_history(state: ClientState, lane: Lane, slot: int) -> bool:
    """Return whether the worker has now been sent the whole history."""
    port, request = lane.port, state.requests[slot]
    if request.epoch != lane.epoch:
        if room(port) < OPEN_SUFFIX_WORDS + request.namespace.length:  # The larger of the two.
            return False
        _put_open(port, request, slot, state.is_patient)
        request.epoch = lane.epoch
        request.sent = 0
        request.finish_owed &= ~(1 << request.worker)  # Opening replaces the slot's former request.
    while unsent(request):
        count = min(unsent(request), port.outgoing.size // _CHUNKS_PER_RING - APPEND_WORDS)
        if room(port) < APPEND_WORDS + count:
            return False
        put_header(port, APPEND, APPEND_WORDS + count)
        put(port, slot)
        put_all(port, words(request.history.span), request.sent, count)
        request.sent += count
        if unsent(request):
            publish(port)
    return True


@kernel
def _put_open(port: Port, request: Request, slot: int, is_patient: bool) -> None:
    if request.is_suffix:
        put_header(port, OPEN_SUFFIX, OPEN_SUFFIX_WORDS + request.namespace.length)
    else:
        put_header(port, OPEN_NGRAM, OPEN_NGRAM_WORDS)
    put(port, slot)
    put(port, request.history.length)
    if request.is_suffix:
        put(port, request.prompt_len)
        put(port, request.stored_len)
        put(port, request.min_confidence)
        put(port, int(request.has_prediction))
        put(port, int(is_patient))
        put_all(port, words(request.namespace.span), 0, request.namespace.length)
    else:
        put(port, request.lookup_min)
        put(port, request.lookup_max)
        put(port, request.latest)
