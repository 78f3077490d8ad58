"""Read a worker's drafts, and cut each to what its request allows."""

from ngramd.shm.client.state import PACKED_HEADER_WORDS, ClientState, Lane, Request, Row
from ngramd.shm.limits import REQUESTS_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import words
from ngramd.shm.wire.lane import take
from ngramd.shm.wire.records import (
    CONFIDENCE_BITS,
    CONFIDENCE_SCALE,
    DRAFT,
    DRAFT_WORDS,
    SCORED_DRAFT,
    STEP_MASK,
    scored_draft_len,
    take_header,
)


@kernel
def receive_drafts(state: ClientState, worker: int) -> bool:
    """Read every reply that has come. False if one is malformed."""
    lane = state.lanes[worker]
    port = lane.port
    while port.read < port.read_limit:
        start = port.read
        kind, size = take_header(port)
        is_scored = kind == SCORED_DRAFT
        if not (kind == DRAFT or is_scored) or size < DRAFT_WORDS or lane.asks_in_flight == 0:
            return False
        count = scored_draft_len(size) if is_scored else size - DRAFT_WORDS
        lane.asks_in_flight -= 1
        step = take(port)
        index = take(port)
        if not lane.is_behind:  # Otherwise it comes too late.
            if step != state.step & STEP_MASK or not 0 <= index < state.batch:
                return False
            row = state.rows[index]
            if row.worker != worker or count > state.k:
                return False
            if row.awaited:
                _store_draft(state, lane, index, count)
                if is_scored:
                    port.read = start + DRAFT_WORDS + count
                    _store_confidences(state, lane, index)
                stop_awaiting(state, row)
        port.read = start + size
    return True


@kernel
def stop_awaiting(state: ClientState, row: Row) -> None:
    row.awaited = False
    state.lanes[row.worker].rows_awaited -= 1
    state.rows_awaited -= 1


@kernel
def _store_draft(state: ClientState, lane: Lane, index: int, count: int) -> None:
    request = state.requests[state.rows[index].handle & (REQUESTS_MAX - 1)]
    if request.handle != state.rows[index].handle:  # Finished since `submit`.
        return
    packed = words(state.packed_drafts.span)
    first = PACKED_HEADER_WORDS + state.batch + index * state.k
    length = 0
    while length < min(count, request.max_model_len - request.history.length):
        token = take(lane.port)
        if not 0 <= token < request.vocab_size:
            break
        packed[first + length] = token
        words(request.history.span)[request.history.length + length] = token
        length += 1
        if _is_stop_token(request, token):
            break
    packed[PACKED_HEADER_WORDS + index] = length
    request.draft_len = length
    request.stored_len = request.history.length


@kernel
def _store_confidences(state: ClientState, lane: Lane, index: int) -> None:
    packed = words(state.packed_drafts.span)
    first = PACKED_HEADER_WORDS + state.batch + (state.batch + index) * state.k
    pair = 0
    for position in range(packed[PACKED_HEADER_WORDS + index]):
        pair = pair >> CONFIDENCE_BITS if position & 1 else take(lane.port)
        packed[first + position] = pair & CONFIDENCE_SCALE


@kernel
def _is_stop_token(request: Request, token: int) -> bool:
    stop_tokens = words(request.stop_tokens.span)
    found = False
    for index in range(request.stop_tokens.length):
        found |= stop_tokens[index] == token
    return found
