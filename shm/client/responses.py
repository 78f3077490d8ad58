"""Hold each response whose request has ended, until a worker has stored all of it.

That has happened once the worker has read past the response's COMPLETE. If the lane starts over
before then, the response is sent again, whole. Its id keeps it from being stored twice.
"""

import ctypes
from typing import Final

from ngramd.shm.client.state import Lane, Owner, Request, ResponseQueue, UnackedResponse
from ngramd.shm.limits import HISTORY_LEN_MAX, WORKERS_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import free, malloc
from ngramd.shm.native.memory import address_of, clear, copy_bytes, copy_words, struct_at, words
from ngramd.shm.native.token_buffer import TokenBuffer, release, reserve
from ngramd.shm.wire import records
from ngramd.shm.wire.lane import peer_read, publish, room, wake_peer

_HELD_WORDS_MAX: Final = (
    2 * HISTORY_LEN_MAX
)  # 32 MiB. Past it, as with no daemon, no more are held.
_UNOPENED: Final = -1
_RESPONSE_BYTES: Final = ctypes.sizeof(UnackedResponse)
_BUFFER_BYTES: Final = ctypes.sizeof(TokenBuffer)


@kernel
def hold_response(owner: Owner, request: Request, slot: int, is_lane_open: bool) -> bool:
    """Take over an ending request's response. Return whether that has ended it in its worker.

    It is written even to a lane that is behind: a worker that wakes needs no more from us.
    """
    lane, unacked = owner.lanes[request.worker], owner.unacked[request.worker]
    port, history = lane.port, request.history
    unsent = history.length - request.sent
    is_held = is_lane_open and request.epoch == lane.epoch and not request.is_lost
    is_sent = is_held and room(port) >= records.APPEND_WORDS + unsent + records.FINISH_WORDS
    if is_sent:
        if unsent:
            records.put_tokens(port, records.APPEND, slot, history, request.sent, unsent)
        records.put_finish(port, records.COMPLETE, slot)
        publish(port)
        wake_peer(port)
    address = _copy_response(owner, request)
    if address:
        struct_at(UnackedResponse, address).end = port.written
        _push(unacked.sent if is_sent else unacked.owed, address)
    return is_sent


@kernel
def flush_unacked(owner: Owner, worker: int) -> None:
    """For a lane that is open: free what has been stored, and send what is owed."""
    lane, sent, owed = owner.lanes[worker], owner.unacked[worker].sent, owner.unacked[worker].owed
    while sent.first and struct_at(UnackedResponse, sent.first).end <= peer_read(lane.port):
        _free(owner, _pop(sent))
    written = lane.port.written
    while owed.first and _send_whole(lane, struct_at(UnackedResponse, owed.first)):
        _push(sent, _pop(owed))
    if lane.port.written != written:
        publish(lane.port)
        wake_peer(lane.port)


@kernel
def has_unacked(owner: Owner, worker: int) -> bool:
    return bool(owner.unacked[worker].sent.first or owner.unacked[worker].owed.first)


@kernel
def resend_unacked(owner: Owner, worker: int, heir: int) -> None:
    """The worker's lane has started over, or is no more. `heir` is to be sent them all."""
    unacked, owed = owner.unacked[worker], owner.unacked[heir].owed
    if unacked.owed.first:
        struct_at(UnackedResponse, unacked.owed.first).sent_len = _UNOPENED
    while heir != worker and unacked.owed.first:
        _push(owed, _pop(unacked.owed))
    while unacked.sent.first:
        struct_at(UnackedResponse, unacked.sent.first).sent_len = _UNOPENED
        _push(owed, _pop(unacked.sent))


@kernel
def drop_unacked(owner: Owner) -> None:
    for worker in range(WORKERS_MAX):
        resend_unacked(owner, worker, 0)
    while owner.unacked[0].owed.first:
        _free(owner, _pop(owner.unacked[0].owed))


@kernel
def _copy_response(owner: Owner, request: Request) -> int:
    """Return a Parting's address, or 0."""
    length = request.history.length - request.prompt_len
    address = malloc(_RESPONSE_BYTES) if owner.unacked_words + length < _HELD_WORDS_MAX else 0
    if address == 0:
        return 0
    clear(address, _RESPONSE_BYTES)
    response = struct_at(UnackedResponse, address)
    if not reserve(response.tokens, length):
        free(address)
        return 0
    tokens = words(response.tokens.span)
    copy_words(words(request.history.span), request.prompt_len, tokens, 0, length)
    response.tokens.length, response.sent_len = length, _UNOPENED
    copy_bytes(
        address_of(response.encoded_options), address_of(request.encoded_options), _BUFFER_BYTES
    )
    clear(address_of(request.encoded_options), _BUFFER_BYTES)
    owner.unacked_words += response.tokens.span.size + response.encoded_options.span.size
    return int(address)


@kernel
def _send_whole(lane: Lane, response: UnackedResponse) -> bool:
    """As much as the ring takes. Return whether that was all."""
    port, tokens = lane.port, response.tokens
    if response.sent_len == _UNOPENED:
        if room(port) < records.OPEN_WORDS + response.encoded_options.length:
            return False
        records.put_open(
            port, records.LEFTOVER_SLOT, (tokens.length, 0, 0), False, response.encoded_options
        )
        response.sent_len = 0
    count = min(tokens.length - response.sent_len, room(port) - records.APPEND_WORDS)
    if count > 0:
        records.put_tokens(
            port, records.APPEND, records.LEFTOVER_SLOT, tokens, response.sent_len, count
        )
        response.sent_len += count
    if response.sent_len < tokens.length or room(port) < records.FINISH_WORDS:
        return False
    records.put_finish(port, records.COMPLETE, records.LEFTOVER_SLOT)
    response.end = port.written
    return True


@kernel
def _free(owner: Owner, address: int) -> None:
    response = struct_at(UnackedResponse, address)
    owner.unacked_words -= response.tokens.span.size + response.encoded_options.span.size
    release(response.tokens)
    release(response.encoded_options)
    free(address)


@kernel
def _push(queue: ResponseQueue, address: int) -> None:
    struct_at(UnackedResponse, address).next = 0
    if queue.first:
        struct_at(UnackedResponse, queue.last).next = address
    else:
        queue.first = address
    queue.last = address


@kernel
def _pop(queue: ResponseQueue) -> int:
    address = queue.first
    queue.first = struct_at(UnackedResponse, address).next
    return address
