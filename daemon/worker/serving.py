"""Decode a lane's records and answer them. Every word is checked before it indexes memory."""

from ngramd.daemon.drafters.ngram.drafter import prefetch_tail
from ngramd.daemon.worker.answering import answer_asks
from ngramd.daemon.worker.indexer import prepare_slice, queue_if_behind
from ngramd.daemon.worker.opening import open_ngram, open_suffix
from ngramd.daemon.worker.requests import append_tokens, close_request, counters_of
from ngramd.daemon.worker.rhythm import note_step
from ngramd.daemon.worker.state import ServedLane, ServedRequest, WorkerState
from ngramd.shm.limits import (
    CLIENTS_MAX,
    DRAFT_LEN_MAX,
    HISTORY_LEN_MAX,
    REQUESTS_MAX,
)
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import monotonic_ns
from ngramd.shm.native.memory import address_of, words
from ngramd.shm.wire.lane import (
    Port,
    announce_epoch,
    own_epoch,
    peer_epoch,
    poll,
    publish,
    put_off,
    take,
    wake_peer,
)
from ngramd.shm.wire.records import (
    APPEND,
    APPEND_WORDS,
    ASK,
    ASK_WORDS,
    FINISH,
    FINISH_WORDS,
    MALFORMED,
    OPEN_NGRAM,
    OPEN_SUFFIX,
    RECORDS_PER_PUBLISH,
    take_header,
)


@kernel
def disown_lane(lane: ServedLane) -> None:
    """For a new worker: close the lane if its predecessor had agreed to the client's epoch."""
    epoch = peer_epoch(lane.port)
    if abs(own_epoch(lane.port)) == epoch:
        lane.epoch = epoch
        announce_epoch(lane.port, -epoch)


@kernel
def has_news(lane: ServedLane) -> bool:
    if peer_epoch(lane.port) != lane.epoch:
        return True
    return lane.is_open and (not poll(lane.port) or lane.port.read < lane.port.read_limit)


@kernel
def serve_lane(state: WorkerState, seat: int) -> None:
    """Act on what `has_news` saw."""
    lane = state.lanes[seat]
    epoch = peer_epoch(lane.port)
    if epoch != lane.epoch:
        lane.epoch = epoch
        _start_over(state, seat, epoch)
    elif not poll(lane.port):  # Also when the client is clearing its positions to start over.
        _start_over(state, seat, -epoch)
    elif not _serve_records(state, seat):
        counters_of(state).malformed_records += 1
        _start_over(state, seat, -epoch)


@kernel
def close_quiet_lanes(state: WorkerState, now_ns: int) -> None:
    """Free the requests of a frozen client. One that was only idle sends them again."""
    for seat in range(CLIENTS_MAX):
        lane = state.lanes[seat]
        if lane.slots_used == 0 or lane.port.read != lane.read_at_sweep:
            lane.read_at_sweep = lane.port.read
            lane.quiet_since_ns = now_ns
        elif now_ns - lane.quiet_since_ns > state.limits.idle_ns:
            _start_over(state, seat, -lane.epoch)


@kernel
def _start_over(state: WorkerState, seat: int, answer: int) -> None:
    lane = state.lanes[seat]
    for slot in range(lane.slots_used):
        close_request(state, state.requests[seat * REQUESTS_MAX + slot])
    lane.slots_used = lane.read_at_sweep = 0
    lane.is_open = answer > 0
    announce_epoch(lane.port, answer)


@kernel
def _serve_records(state: WorkerState, seat: int) -> bool:
    """Return False at the first malformed record."""
    lane = state.lanes[seat]
    port = lane.port
    written = port.written
    state.asks_held = 0
    while port.read < port.read_limit:
        for _ in range(RECORDS_PER_PUBLISH):
            if not _serve_record(state, seat):
                return False
            if port.read == port.read_limit:
                break
        if not answer_asks(state, port):
            return False
        publish(port)
        counters_of(state).heartbeat += 1
    wake_peer(port)  # Only now: a client woken on our core would take it from us.
    if port.written != written:
        note_step(lane.rhythm, monotonic_ns())
    return True


@kernel
def _serve_record(state: WorkerState, seat: int) -> bool:
    lane = state.lanes[seat]
    port = lane.port
    kind, size = take_header(port)
    slot = take(port)
    if kind == MALFORMED or not 0 <= slot < REQUESTS_MAX:
        return False
    request = state.requests[seat * REQUESTS_MAX + slot]
    if kind == ASK and size >= ASK_WORDS:
        return _hold_ask(state, request, port, size - ASK_WORDS)
    if not answer_asks(state, port):  # This record may change a history that was asked about.
        return False
    if kind == APPEND:
        is_sound = _serve_append(state, request, port, size - APPEND_WORDS)
        queue_if_behind(state, request)
        return is_sound
    if kind in (OPEN_NGRAM, OPEN_SUFFIX):
        lane.slots_used = max(lane.slots_used, slot + 1)
        if kind == OPEN_NGRAM:
            return open_ngram(state, request, port, size)
        return open_suffix(state, request, port, size)
    if kind == FINISH and size == FINISH_WORDS:
        close_request(state, request)
        return True
    return False


@kernel
def _serve_append(state: WorkerState, request: ServedRequest, port: Port, count: int) -> bool:
    if not request.is_open or request.history.length + count > HISTORY_LEN_MAX:
        return False
    append_tokens(state, request, port, count)
    return True


@kernel
def _hold_ask(state: WorkerState, request: ServedRequest, port: Port, count: int) -> bool:
    ask = state.asks[state.asks_held]
    ask.request = address_of(request)
    ask.step = take(port)
    ask.row = take(port)
    ask.k = take(port)
    if request.is_patient and request.suffix and prepare_slice(state, request, ask.k):
        put_off(port, ASK_WORDS)  # The other lanes go first.
        return True
    state.asks_held += 1
    prefetch_tail(words(request.history.span), request.history.length)
    return 0 <= ask.k <= DRAFT_LEN_MAX and _serve_append(state, request, port, count)
