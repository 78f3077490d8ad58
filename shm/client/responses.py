"""Hold each response whose request has ended, until a worker has stored all of it.

That has happened once the worker has read past the response's COMPLETE. If the lane starts over
before then, the response is sent again, whole. Its id keeps it from being stored twice.
"""

import ctypes
from typing import Final

from ngramd.shm.client.state import Lane, Owner, Parting, PartingQueue, Request
from ngramd.shm.limits import HISTORY_LEN_MAX, WORKERS_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import free, malloc
from ngramd.shm.native.memory import address_of, clear, copy_bytes, copy_words, struct_at, words
from ngramd.shm.native.token_buffer import TokenBuffer, release, reserve
from ngramd.shm.wire.lane import peer_head, publish, room, wake_peer
from ngramd.shm.wire.records import (
    APPEND,
    APPEND_WORDS,
    COMPLETE,
    FINISH_WORDS,
    LEFTOVER_SLOT,
    OPEN_WORDS,
    put_finish,
    put_open,
    put_tokens,
)

_HELD_WORDS_MAX: Final = (
    2 * HISTORY_LEN_MAX
)  # 32 MiB. Past it, as with no daemon, no more are held.
_UNOPENED: Final = -1
_PARTING_BYTES: Final = ctypes.sizeof(Parting)
_BUFFER_BYTES: Final = ctypes.sizeof(TokenBuffer)


@kernel
def part(owner: Owner, request: Request, slot: int, is_lane_open: bool) -> bool:
    """Take over an ending request's response. Return whether that has ended it in its worker.

    It is written even to a lane that is behind: a worker that wakes needs no more from us.
    """
    lane, partings = owner.lanes[request.worker], owner.partings[request.worker]
    port, history = lane.port, request.history
    unsent = history.length - request.sent
    is_held = is_lane_open and request.epoch == lane.epoch and not request.is_lost
    is_sent = is_held and room(port) >= APPEND_WORDS + unsent + FINISH_WORDS
    if is_sent:
        if unsent:
            put_tokens(port, APPEND, slot, history, request.sent, unsent)
        put_finish(port, COMPLETE, slot)
        publish(port)
        wake_peer(port)
    address = _copy_response(owner, request)
    if address:
        struct_at(Parting, address).end = port.written
        _push(partings.sent if is_sent else partings.owed, address)
    return is_sent


@kernel
def tend_partings(owner: Owner, worker: int) -> None:
    """For a lane that is open: free what has been stored, and send what is owed."""
    lane, sent, owed = owner.lanes[worker], owner.partings[worker].sent, owner.partings[worker].owed
    while sent.first and struct_at(Parting, sent.first).end <= peer_head(lane.port):
        _free(owner, _pop(sent))
    written = lane.port.written
    while owed.first and _send_whole(lane, struct_at(Parting, owed.first)):
        _push(sent, _pop(owed))
    if lane.port.written != written:
        publish(lane.port)
        wake_peer(lane.port)


@kernel
def has_partings(owner: Owner, worker: int) -> bool:
    return bool(owner.partings[worker].sent.first or owner.partings[worker].owed.first)


@kernel
def owe_again(owner: Owner, worker: int, heir: int) -> None:
    """The worker's lane has started over, or is no more. `heir` is to be sent them all."""
    partings, owed = owner.partings[worker], owner.partings[heir].owed
    if partings.owed.first:
        struct_at(Parting, partings.owed.first).sent_len = _UNOPENED
    while heir != worker and partings.owed.first:
        _push(owed, _pop(partings.owed))
    while partings.sent.first:
        struct_at(Parting, partings.sent.first).sent_len = _UNOPENED
        _push(owed, _pop(partings.sent))


@kernel
def drop_partings(owner: Owner) -> None:
    for worker in range(WORKERS_MAX):
        owe_again(owner, worker, 0)
    while owner.partings[0].owed.first:
        _free(owner, _pop(owner.partings[0].owed))


@kernel
def _copy_response(owner: Owner, request: Request) -> int:
    """Return a Parting's address, or 0."""
    length = request.history.length - request.prompt_len
    address = malloc(_PARTING_BYTES) if owner.parted_words + length < _HELD_WORDS_MAX else 0
    if address == 0:
        return 0
    clear(address, _PARTING_BYTES)
    parting = struct_at(Parting, address)
    if not reserve(parting.tokens, length):
        free(address)
        return 0
    tokens = words(parting.tokens.span)
    copy_words(words(request.history.span), request.prompt_len, tokens, 0, length)
    parting.tokens.length, parting.sent_len = length, _UNOPENED
    copy_bytes(address_of(parting.terms), address_of(request.terms), _BUFFER_BYTES)
    clear(address_of(request.terms), _BUFFER_BYTES)
    owner.parted_words += parting.tokens.span.size + parting.terms.span.size
    return int(address)


@kernel
def _send_whole(lane: Lane, parting: Parting) -> bool:
    """As much as the ring takes. Return whether that was all."""
    port, tokens = lane.port, parting.tokens
    if parting.sent_len == _UNOPENED:
        if room(port) < OPEN_WORDS + parting.terms.length:
            return False
        put_open(port, LEFTOVER_SLOT, (tokens.length, 0, 0), False, parting.terms)
        parting.sent_len = 0
    count = min(tokens.length - parting.sent_len, room(port) - APPEND_WORDS)
    if count > 0:
        put_tokens(port, APPEND, LEFTOVER_SLOT, tokens, parting.sent_len, count)
        parting.sent_len += count
    if parting.sent_len < tokens.length or room(port) < FINISH_WORDS:
        return False
    put_finish(port, COMPLETE, LEFTOVER_SLOT)
    parting.end = port.written
    return True


@kernel
def _free(owner: Owner, address: int) -> None:
    parting = struct_at(Parting, address)
    owner.parted_words -= parting.tokens.span.size + parting.terms.span.size
    release(parting.tokens)
    release(parting.terms)
    free(address)


@kernel
def _push(queue: PartingQueue, address: int) -> None:
    struct_at(Parting, address).next = 0
    if queue.first:
        struct_at(Parting, queue.last).next = address
    else:
        queue.first = address
    queue.last = address


@kernel
def _pop(queue: PartingQueue) -> int:
    address = queue.first
    queue.first = struct_at(Parting, address).next
    return address
