"""Hold each response whose request has ended, until a worker has stored all of it.

That has happened once the worker has read past the response's COMPLETE. If the lane is reset
before then, the response is sent again, whole. Its id keeps it from being stored twice.
"""

from typing import Final

from ngramd.shm.client.state import Owner, Request, ResponseQueue, UnackedResponse
from ngramd.shm.limits import HISTORY_LEN_MAX, WORKERS_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import calloc, free
from ngramd.shm.native.memory import (
    clear_struct,
    copy_struct,
    copy_words,
    size_of,
    struct_at,
    words,
)
from ngramd.shm.native.token_buffer import release, reserve
from ngramd.shm.wire import records
from ngramd.shm.wire.lane import Port, notify_peer, peer_read, room

_HELD_WORDS_MAX: Final = 2 * HISTORY_LEN_MAX  # 32 MiB. Past it, as with no daemon, none are added.
_UNOPENED: Final = -1


@kernel
def hold_response(owner: Owner, request: Request, slot: int, is_lane_open: bool) -> bool:
    """Keep a finishing request's response, and return whether its COMPLETE was sent.

    It is sent even on a lane that is behind, so that a worker that wakes needs no more from us.
    """
    lane = owner.lanes[request.worker]
    port, history, written = lane.port, request.history, lane.port.written
    unsent = history.length - request.sent
    is_open = is_lane_open and request.epoch == lane.epoch and not request.is_lost
    is_sent = is_open and room(port) >= records.APPEND_WORDS + unsent + records.FINISH_WORDS
    if is_sent:
        if unsent:
            records.put_tokens(port, records.APPEND, slot, history, request.sent, unsent)
        records.put_finish(port, records.COMPLETE, slot)
        notify_peer(port, written)
    address = _copy_response(owner, request)
    if address:
        struct_at(UnackedResponse, address).end = port.written
        sent, pending = owner.sent_responses[request.worker], owner.unsent_responses[request.worker]
        _push(sent if is_sent else pending, address)
    return is_sent


@kernel
def flush_unacked(owner: Owner, worker: int) -> None:
    """Free the responses that the worker has stored, and send others. The lane must be open."""
    port = owner.lanes[worker].port
    sent, unsent = owner.sent_responses[worker], owner.unsent_responses[worker]
    while sent.first and struct_at(UnackedResponse, sent.first).end <= peer_read(port):
        _free(owner, _pop(sent))
    written = port.written
    while unsent.first and _send_whole(port, struct_at(UnackedResponse, unsent.first)):
        _push(sent, _pop(unsent))
    notify_peer(port, written)


@kernel
def resend_unacked(owner: Owner, worker: int, new_worker: int) -> None:
    """Queue a worker's responses anew for `new_worker`, after its lane is reset or gone."""
    sent, unsent = owner.sent_responses[worker], owner.unsent_responses[worker]
    target = owner.unsent_responses[new_worker]
    if unsent.first:
        struct_at(UnackedResponse, unsent.first).sent_len = _UNOPENED
    while new_worker != worker and unsent.first:
        _push(target, _pop(unsent))
    while sent.first:
        struct_at(UnackedResponse, sent.first).sent_len = _UNOPENED
        _push(target, _pop(sent))


@kernel
def drop_unacked(owner: Owner) -> None:
    for worker in range(WORKERS_MAX):
        resend_unacked(owner, worker, 0)
    while owner.unsent_responses[0].first:
        _free(owner, _pop(owner.unsent_responses[0]))


@kernel
def _copy_response(owner: Owner, request: Request) -> int:
    """Return the address of a new UnackedResponse, or 0 if there is no room for one."""
    length = request.history.length - request.prompt_len
    has_room = owner.unacked_words + length < _HELD_WORDS_MAX
    address = calloc(1, size_of(UnackedResponse)) if has_room else 0
    if address == 0:
        return 0
    response = struct_at(UnackedResponse, address)
    if not reserve(response.tokens, length):
        free(address)
        return 0
    tokens = words(response.tokens.span)
    copy_words(words(request.history.span), request.prompt_len, tokens, 0, length)
    response.tokens.length, response.sent_len = length, _UNOPENED
    copy_struct(response.encoded_options, request.encoded_options)
    clear_struct(request.encoded_options)  # The response has taken this buffer over.
    owner.unacked_words += response.tokens.span.size + response.encoded_options.span.size
    return int(address)


@kernel
def _send_whole(port: Port, response: UnackedResponse) -> bool:
    """Send as much of a response as the ring takes, and return whether that was all."""
    slot, tokens = records.LEFTOVER_SLOT, response.tokens
    if response.sent_len == _UNOPENED:
        if room(port) < records.OPEN_WORDS + response.encoded_options.length:
            return False
        records.put_open(port, slot, (tokens.length, 0, 0), False, response.encoded_options)
        response.sent_len = 0
    count = min(tokens.length - response.sent_len, room(port) - records.APPEND_WORDS)
    if count > 0:
        records.put_tokens(port, records.APPEND, slot, tokens, response.sent_len, count)
        response.sent_len += count
    if response.sent_len < tokens.length or room(port) < records.FINISH_WORDS:
        return False
    records.put_finish(port, records.COMPLETE, slot)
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
