"""Serve the worker's side of a lane: agree on its epoch, apply its records, answer its asks."""

from typing import Final

from ngramd.daemon.corpus.store.writer import wipe_scratch
from ngramd.daemon.drafters import dispatch
from ngramd.daemon.worker import requests
from ngramd.daemon.worker.deferred import clear_recent, defer_work
from ngramd.daemon.worker.state import SLOTS, ServedLane, ServedRequest, WorkerState
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.native.arithmetic import lowest_bit
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import monotonic_ns
from ngramd.shm.native.memory import (
    address_of,
    clear_struct,
    copy_bytes,
    prefetch,
    size_of,
    struct_at,
    word_address,
    words,
)
from ngramd.shm.wire import records
from ngramd.shm.wire.lane import (
    announce_epoch,
    defer_record,
    own_epoch,
    peek,
    peer_epoch,
    peer_read,
    poll,
    publish_and_wipe,
    room,
    wake_peer,
    wipe,
)

_LANE_TURN_NS: Final = 100_000  # After this long on one lane, a worker serves the others.
_CACHE_LINE_BYTES: Final = 64
_WARMED_REQUESTS_MAX: Final = 24
_WARMED_SLOTS_MAX: Final = 64


@kernel
def disown_lane(lane: ServedLane) -> None:
    """Close the lane if the previous worker had accepted its epoch. A new worker calls this."""
    epoch = peer_epoch(lane.port)
    if abs(own_epoch(lane.port)) == epoch:
        lane.epoch = epoch
        announce_epoch(lane.port, -epoch)


@kernel
def has_news(lane: ServedLane) -> bool:
    """Return whether the client has changed its epoch, written records or broken the ring."""
    if peer_epoch(lane.port) != lane.epoch:
        return True
    return lane.is_open and (not poll(lane.port) or lane.port.read < lane.port.read_limit)


@kernel
def any_news(state: WorkerState) -> bool:
    for client in range(CLIENTS_MAX):  # noqa: SIM110 - numba has no generator expressions.
        if has_news(state.lanes[client]):
            return True
    return False


@kernel
def serve_lane(state: WorkerState, client: int) -> bool:
    """Act on what `has_news` saw, and return whether an ask was answered that its client awaits."""
    lane = state.lanes[client]
    epoch, written = peer_epoch(lane.port), lane.port.written
    # A client that has left may have written the ends of its responses just before.
    has_left = epoch == -lane.epoch and lane.is_open
    has_last_records = has_left and poll(lane.port) and lane.port.read < lane.port.read_limit
    if epoch != lane.epoch and not has_last_records:
        lane.epoch = epoch
        _wipe_lane(lane, False)
        _start_over(state, client, epoch)
    elif not poll(lane.port):  # Also when the client is clearing its positions to start over.
        _start_over(state, client, -epoch)
    elif not _serve_records(state, client):
        requests.counters_of(state).malformed_records += 1
        _start_over(state, client, -epoch)
    return lane.port.written > written and state.reply.row < records.FIRST_SHADOW_ROW


@kernel
def close_idle_lanes(state: WorkerState, now_ns: int) -> None:
    """Free the requests of frozen clients. A client that was only idle sends its own again."""
    for client in range(CLIENTS_MAX):
        lane = state.lanes[client]
        if lane.slots_used == 0 or lane.port.read != lane.read_at_check:
            lane.read_at_check = lane.port.read
            lane.idle_since_ns = now_ns
        elif now_ns - lane.idle_since_ns > state.limits.idle_ns:
            _start_over(state, client, -lane.epoch)


@kernel
def wipe_memory(state: WorkerState) -> None:
    """Zero the tokens and names that earlier steps left in the rings and in scratch memory.

    Only drafts written since the last wipe may stay, as their clients may not have read them.
    """
    for client in range(CLIENTS_MAX):
        lane = state.lanes[client]
        if peer_epoch(lane.port):
            _wipe_lane(lane, lane.is_open)
    for number in range(len(state.drafters)):
        served = state.drafters[number]
        copy_bytes(served.workspace, served.blank_workspace, served.workspace_bytes)
    clear_struct(state.reply)
    clear_struct(state.opening)
    wipe_scratch(state.writer)


@kernel
def _wipe_lane(lane: ServedLane, is_in_use: bool) -> None:
    port = lane.port
    kept_from = max(lane.written_at_wipe, peer_read(port)) if is_in_use else port.written
    wipe(port.outgoing, port.written, kept_from + port.outgoing.size)
    lane.written_at_wipe = port.written
    if not is_in_use:
        wipe(port.incoming, 0, port.incoming.size)


@kernel
def warm_cache(state: WorkerState, client: int) -> None:
    """Reload what the lane's next step will read, as the forward pass has evicted it.

    This cuts the paced step of benchmarks/latency/suffix_step.py from 28 to 25 µs for one request,
    and gains nothing measurable from 32 requests on.
    """
    lane, count = state.lanes[client], 0
    for slot in range(min(lane.slots_used, _WARMED_SLOTS_MAX) if lane.k else 0):
        request = state.requests[client * SLOTS + slot]
        if request.is_open and not request.is_lost:
            if count == _WARMED_REQUESTS_MAX or any_news(state):
                return
            dispatch.warm_cache(request.shown.drafter, request.shown, lane.k)
            count += 1
            requests.counters_of(state).warming_drafts += 1


@kernel
def _start_over(state: WorkerState, client: int, answer: int) -> None:
    """Drop the lane's requests, and announce `answer` as its epoch. A negative one closes it."""
    lane = state.lanes[client]
    for slot in range(lane.slots_used):
        requests.close_request(state, state.requests[client * SLOTS + slot])
    requests.close_request(state, state.requests[client * SLOTS + records.LEFTOVER_SLOT])
    lane.slots_used = lane.read_at_check = lane.written_at_wipe = 0
    lane.is_open = answer > 0
    announce_epoch(lane.port, answer)


@kernel
def _serve_records(state: WorkerState, client: int) -> bool:
    """Serve the lane's records for one time slice. Return False at the first malformed one."""
    port = state.lanes[client].port
    state.asks_held = stop_ns = 0
    while port.read < port.read_limit:
        _prefetch_requests(state, client)
        for _ in range(records.RECORDS_PER_PUBLISH):
            if not _serve_record(state, client):
                return False
            if port.read == port.read_limit:
                break
        if not _answer_asks(state, client):
            return False
        publish_and_wipe(port)
        requests.counters_of(state).heartbeat += 1
        if port.read < port.read_limit:
            now_ns = monotonic_ns()
            stop_ns = stop_ns or now_ns + _LANE_TURN_NS
            if now_ns > stop_ns:
                return True
    wake_peer(port)  # Wake it last, as a client woken on our core would preempt us.
    return True


@kernel
def _prefetch_requests(state: WorkerState, client: int) -> None:
    """Prefetch the requests of the next records. Unchecked slots are safe to prefetch."""
    port = state.lanes[client].port
    position = port.read
    for _ in range(records.RECORDS_PER_PUBLISH):
        size, slot = records.peek_record(port, position)
        request = state.requests[client * SLOTS + slot]
        for offset in range(0, size_of(ServedRequest), _CACHE_LINE_BYTES):
            prefetch(address_of(request) + offset)
        history = request.shown.history
        prefetch(word_address(words(history.span), history.length))
        position += size
        if not port.read < position < port.read_limit:
            return


@kernel
def _serve_record(state: WorkerState, client: int) -> bool:
    lane = state.lanes[client]
    port = lane.port
    kind, size, slot = records.take_slot(port)
    if kind == records.MALFORMED:
        return False
    request = state.requests[client * SLOTS + slot]
    is_ask = kind in (records.ASK, records.HURRIED_ASK)
    # Any record but another ask of the same step may change a history that was asked about.
    joins_held = is_ask and (
        state.asks_held == 0 or peek(port, port.read) == state.asks[0].ask.step
    )
    if not (joins_held or _answer_asks(state, client)):
        return False
    if is_ask:
        return _hold_ask(state, client, request, size, kind == records.HURRIED_ASK)
    if kind == records.OPEN:
        lane.slots_used = max(lane.slots_used, slot % records.LEFTOVER_SLOT + 1)
        is_valid = records.take_open(port, size, state.opening)
        return is_valid and requests.open_request(state, request, state.opening)
    if kind == records.FINISH:
        requests.close_request(state, request)
        return True
    if kind == records.COMPLETE:
        requests.complete_request(state, request)
        return True
    count = size - records.APPEND_WORDS
    if kind == records.APPEND:
        is_valid = requests.append_tokens(state, request, port, count, False)
    else:
        is_valid = kind == records.PREPEND and requests.prepend_tokens(request, port, count)
    defer_work(state, client, request)
    return is_valid


@kernel
def _hold_ask(
    state: WorkerState, client: int, request: ServedRequest, size: int, is_hurried: bool
) -> bool:
    """Read an ask, and hold it to be answered with its group. Return False if it is malformed."""
    lane, held = state.lanes[client], state.asks[state.asks_held]
    port, ask, turn = lane.port, held.ask, held.turn
    if not records.take_ask(port, size, ask) or not request.is_open:
        return False
    if request.is_blocking:  # Its draft must see all the tokens of earlier steps.
        if ask.step != lane.step and clear_recent(state, client):
            lane.step = ask.step
        if ask.step != lane.step or requests.prepare_slice(state, request, ask.k):
            defer_record(port, records.ASK_WORDS)  # The other lanes go first.
            return True
    held.request, lane.k = address_of(request), ask.k
    turn.k, turn.min_confidence, turn.is_hurried = ask.k, ask.min_confidence, is_hurried
    turn.index, turn.prepare_calls = state.asks_held, 0
    state.asks_held += 1
    return requests.append_tokens(state, request, port, size - records.ASK_WORDS, is_hurried)


@kernel
def _answer_asks(state: WorkerState, client: int) -> bool:
    """Write a reply to each held ask. Return False if the client left no room for one.

    A draft is a chain of cache misses. Advancing the whole group by one miss at a time lets the
    misses overlap.
    """
    port, count, reply = state.lanes[client].port, state.asks_held, state.reply
    state.asks_held = unprepared = 0
    for index in range(count):
        held = state.asks[index]
        request = struct_at(ServedRequest, held.request)
        unprepared |= requests.catch_up(state, request, held.turn) << index
    while unprepared and count > 1:
        rest = unprepared
        while rest:
            index, rest = lowest_bit(rest), rest & (rest - 1)
            held = state.asks[index]
            shown = struct_at(ServedRequest, held.request).shown
            if not dispatch.prepare(shown.drafter, shown, held.turn):
                unprepared ^= 1 << index
            held.turn.prepare_calls += 1
    for index in range(count):
        held = state.asks[index]
        request = struct_at(ServedRequest, held.request)
        reply.step, reply.row = held.ask.step, held.ask.row
        requests.draft(state, request, held.turn, reply)
        if room(port) < records.reply_words(reply.kind, held.ask.k):
            return False
        records.put_reply(port, reply)
        defer_work(state, client, request)
    requests.counters_of(state).drafts += count
    return True
