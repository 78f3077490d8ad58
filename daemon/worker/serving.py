"""The worker's half of a lane: agree to its epoch, act on its records, and answer its asks."""

from ngramd.daemon.drafters import dispatch
from ngramd.daemon.drafters.interface import PREFETCH_LINKS
from ngramd.daemon.worker.requests import (
    append_tokens,
    close_request,
    counters_of,
    draft,
    open_request,
    prepare_slice,
    queue_if_behind,
)
from ngramd.daemon.worker.state import ServedLane, ServedRequest, WorkerState
from ngramd.shm.limits import CLIENTS_MAX, REQUESTS_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, struct_at
from ngramd.shm.wire.lane import (
    Port,
    announce_epoch,
    own_epoch,
    peer_epoch,
    poll,
    publish,
    put_off,
    room,
    wake_peer,
)
from ngramd.shm.wire.records import (
    APPEND,
    APPEND_WORDS,
    ASK,
    ASK_WORDS,
    FINISH,
    MALFORMED,
    OPEN,
    RECORDS_PER_PUBLISH,
    put_reply,
    reply_words_max,
    take_ask,
    take_open,
    take_slot,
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
def serve_lane(state: WorkerState, seat: int) -> bool:
    """Act on what `has_news` saw, and return whether an ask was answered."""
    lane = state.lanes[seat]
    epoch, written = peer_epoch(lane.port), lane.port.written
    if epoch != lane.epoch:
        lane.epoch = epoch
        _start_over(state, seat, epoch)
    elif not poll(lane.port):  # Also when the client is clearing its positions to start over.
        _start_over(state, seat, -epoch)
    elif not _serve_records(state, seat):
        counters_of(state).malformed_records += 1
        _start_over(state, seat, -epoch)
    return lane.port.written > written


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
    port = state.lanes[seat].port
    state.asks_held = 0
    while port.read < port.read_limit:
        for _ in range(RECORDS_PER_PUBLISH):
            if not _serve_record(state, seat):
                return False
            if port.read == port.read_limit:
                break
        if not _answer_asks(state, port):
            return False
        publish(port)
        counters_of(state).heartbeat += 1
    wake_peer(port)  # Only now: a client woken on our core would take it from us.
    return True


@kernel
def _serve_record(state: WorkerState, seat: int) -> bool:
    lane = state.lanes[seat]
    port = lane.port
    kind, size, slot = take_slot(port)
    if kind == MALFORMED:
        return False
    request = state.requests[seat * REQUESTS_MAX + slot]
    if kind == ASK:
        return _hold_ask(state, request, port, size)
    if not _answer_asks(state, port):  # This record may change a history that was asked about.
        return False
    if kind == APPEND:
        is_sound = append_tokens(state, request, port, size - APPEND_WORDS)
        queue_if_behind(state, request)
        return is_sound
    if kind == OPEN:
        lane.slots_used = max(lane.slots_used, slot + 1)
        return take_open(port, size, state.opening) and open_request(state, request, state.opening)
    if kind == FINISH:
        close_request(state, request)
    return kind == FINISH


@kernel
def _hold_ask(state: WorkerState, request: ServedRequest, port: Port, size: int) -> bool:
    held = state.asks[state.asks_held]
    held.request = address_of(request)
    if not take_ask(port, size, held.ask) or not request.is_open:
        return False
    if request.is_patient and prepare_slice(state, request, held.ask.k):
        put_off(port, ASK_WORDS)  # The other lanes go first.
        return True
    state.asks_held += 1
    return append_tokens(state, request, port, size - ASK_WORDS)


@kernel
def _answer_asks(state: WorkerState, port: Port) -> bool:
    """Write a reply to each held ask. False if the client left no room for one.

    A look-up is a chain of cache misses. Taking the whole group through one link at a time lets
    the misses overlap.
    """
    count, reply = state.asks_held, state.reply
    state.asks_held = 0
    for link in range(PREFETCH_LINKS if count > 1 else 0):
        for number in range(count):
            request = struct_at(ServedRequest, state.asks[number].request)
            if not request.is_lost:
                dispatch.prefetch(request.shown.drafter, request.shown, link)
    for number in range(count):
        ask, request = state.asks[number].ask, struct_at(ServedRequest, state.asks[number].request)
        if room(port) < reply_words_max(ask.k):
            return False
        reply.step, reply.row = ask.step, ask.row
        draft(state, request, ask.k, reply)
        put_reply(port, reply)
        queue_if_behind(state, request)
    counters_of(state).drafts += count
    return True
