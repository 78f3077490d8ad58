"""The compiled functions that `Client` calls. Each but `nap` holds the GIL throughout."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ngramd.shm.client.epochs import sync_lane
from ngramd.shm.client.intake import ACCEPTED, take_step
from ngramd.shm.client.sending import add_to_backlog, send_backlog
from ngramd.shm.client.state import SUBMITTED, ClientState, release_buffers
from ngramd.shm.client.step import await_drafts, begin_step, end_step
from ngramd.shm.limits import TOKEN_MAX, TOKEN_MIN
from ngramd.shm.native.compiler import compile_entry
from ngramd.shm.native.cpython import (
    PyObject,
    from_object,
    list_item,
    list_size,
    new_bytearray,
    none,
    read_int,
    to_object,
)
from ngramd.shm.native.libc import memmove, monotonic_ns
from ngramd.shm.native.memory import struct_at, words
from ngramd.shm.native.structs import WORD_BYTES
from ngramd.shm.native.token_buffer import TokenBuffer, release, reserve
from ngramd.shm.wire.doorbell import sleep
from ngramd.shm.wire.layout import Doorbell


def submit(address: int, handles: PyObject, new_tokens: PyObject, k: PyObject) -> int:
    """Return ACCEPTED, or one of `intake`'s refusals."""
    state = struct_at(ClientState, address)
    began_ns = monotonic_ns()
    verdict = take_step(
        state, from_object(handles), from_object(new_tokens), read_int(from_object(k))
    )
    if verdict == ACCEPTED:
        begin_step(state)
        state.submit_ns = monotonic_ns() - began_ns
    return verdict


def collect(address: int) -> Any:
    """Return the step's packed drafts, or None if there is no step or it needs more time."""
    state = struct_at(ClientState, address)
    if state.phase != SUBMITTED or not await_drafts(state):
        return to_object(none())
    end_step(state)
    drafts = state.packed_drafts
    return to_object(new_bytearray(drafts.span.address, drafts.length * WORD_BYTES))


def nap(doorbell_address: int, ticket: int, timeout_ns: int) -> None:
    sleep(struct_at(Doorbell, doorbell_address), ticket, timeout_ns)


def fill_from_array(buffer_address: int, tokens_address: int, count: int) -> bool:
    """Return False if memory ran out."""
    buffer = struct_at(TokenBuffer, buffer_address)
    if not reserve(buffer, count):
        return False
    memmove(buffer.span.address, tokens_address, count * WORD_BYTES)
    buffer.length = count
    return True


def fill_from_list(buffer_address: int, tokens: PyObject) -> bool:
    """Return False if memory ran out, or an item is not a plain int that fits int32."""
    buffer = struct_at(TokenBuffer, buffer_address)
    items = from_object(tokens)
    count = list_size(items)
    if not reserve(buffer, count):
        return False
    for index in range(count):
        token = read_int(list_item(items, index))
        if not TOKEN_MIN <= token <= TOKEN_MAX:
            return False
        words(buffer.span)[index] = token
    buffer.length = count
    return True


def sync_slot(address: int, slot: int) -> None:
    """Act on a slot that was just taken or freed, and tell its worker if there is room."""
    state = struct_at(ClientState, address)
    request = state.requests[slot]
    lane = state.lanes[request.worker]
    if request.handle == 0:
        if request.epoch:
            request.finish_owed |= 1 << request.worker
        request.epoch = request.sent = request.draft_len = 0
        release_buffers(request)
    add_to_backlog(lane, slot)
    send_backlog(state, request.worker)


def count_open_lanes(address: int) -> int:
    state = struct_at(ClientState, address)
    count = 0
    for worker in range(state.workers):
        count += sync_lane(state, state.lanes[worker])
    return count


def free_memory(address: int) -> None:
    state = struct_at(ClientState, address)
    for slot in range(state.slots_used):
        release_buffers(state.requests[slot])
    release(state.packed_drafts)


class Entries(NamedTuple):
    submit: Callable[[int, Any, Any, Any], int]
    collect: Callable[[int], bytearray | None]
    nap: Callable[[int, int, int], None]
    fill_from_array: Callable[[int, int, int], bool]
    fill_from_list: Callable[[int, list[Any]], bool]
    sync_slot: Callable[[int, int], None]
    count_open_lanes: Callable[[int], int]
    free_memory: Callable[[int], None]


def compile_entries() -> Entries:
    return Entries(
        compile_entry(submit),
        compile_entry(collect),
        compile_entry(nap, nogil=True),
        compile_entry(fill_from_array),
        compile_entry(fill_from_list),
        compile_entry(sync_slot),
        compile_entry(count_open_lanes),
        compile_entry(free_memory),
    )
