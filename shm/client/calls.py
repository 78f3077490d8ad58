"""Define the compiled functions that `Client` calls. Each queues all of a call, or none of it.

Only the common forms of argument are read here. For any other, `Client` converts them or raises.
"""

import functools
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numpy as np

from ngramd.shm import limits
from ngramd.shm.client import codes
from ngramd.shm.client.call_queue import drain, is_full, push
from ngramd.shm.client.drafts import packed_words
from ngramd.shm.client.histories import release_buffers
from ngramd.shm.client.state import SLOT_MASK, Caller, Chunk, ClientState, Request, Step
from ngramd.shm.client.step import NO_WAIT, SLEEP, SPIN
from ngramd.shm.limits import PADDING, REQUESTS_MAX, TOKEN_MAX, TOKEN_MIN
from ngramd.shm.native import cpython, memory
from ngramd.shm.native.atomics import load_acquire
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.cpython import PyObject, from_object
from ngramd.shm.native.libc import calloc, free, malloc, monotonic_ns
from ngramd.shm.native.memory import address_of, read_at, size_of, struct_at, word_address, words
from ngramd.shm.native.structs import WORD_BYTES
from ngramd.shm.native.token_buffer import TokenBuffer, release, reserve

_SIGNED_FORMATS: Final = (ord("i"), ord("l"), ord("q"))


def propose(address: int, handles: PyObject, new_tokens: PyObject, k: PyObject) -> Any:
    """Run a whole step. Return its packed drafts, or None if `Client` has more to do."""
    state = struct_at(ClientState, address)
    step = state.step
    status = _queue_step(state, from_object(handles), from_object(new_tokens), from_object(k))
    state.caller.status = status
    is_over = status == codes.QUEUED and _await_step(state)
    must_report = step.rows_missed + step.rows_refused + step.workers_wanted > 0
    if is_over and not (must_report or step.checks_daemon or state.caller.has_borrowed):
        return cpython.to_object(_hand_over(state))
    return cpython.to_object(cpython.none())


def run(address: int, collects: int) -> Any:
    """Drain the queue for a while. If `collects`, return the step's drafts once it is over."""
    state = struct_at(ClientState, address)
    if not collects:
        drain(state.owner, state.queue, NO_WAIT)
    elif state.caller.has_step and not state.caller.is_closed and _await_step(state):
        return cpython.to_object(_hand_over(state))
    return cpython.to_object(cpython.none())


def queue_step(address: int, handles: PyObject, new_tokens: PyObject, k: PyObject) -> int:
    state = struct_at(ClientState, address)
    return _queue_step(state, from_object(handles), from_object(new_tokens), from_object(k))


def queue_open(
    address: int, serial: int, resumed: int, template: int, parts: PyObject, sections: int
) -> int:
    """Queue the opening of a request. Return its handle, or a negative status code.

    `template` is the address of a Request that has its settings and no tokens. `parts` lists the
    padded prediction, the prompt, the stop, banned and end tokens, and the encoded options. Each
    is a list or a contiguous int32 array. The prompt's first `missing_len` tokens are left out.
    `resumed` is 0, or the handle of an open request, which is then reused.
    """
    state = struct_at(ClientState, address)
    caller = state.caller
    status = _admit(state)
    if status != codes.QUEUED:
        return status
    if resumed and caller.slots[resumed & SLOT_MASK].handle != resumed:
        return codes.UNKNOWN_HANDLE
    if not resumed and caller.free_count == 0 and caller.slots_used == REQUESTS_MAX:
        return codes.OUT_OF_SLOTS
    allocation = malloc(size_of(Request))
    if allocation == 0:
        return codes.OUT_OF_MEMORY
    request = struct_at(Request, allocation)
    memory.copy_struct(request, struct_at(Request, template))
    request.history.length = request.missing_len
    token_sets = request.stop_tokens, request.banned_tokens, request.end_tokens
    targets = (request.history, request.history) + token_sets + (request.encoded_options,)  # noqa: RUF005
    for number in range(len(targets)):
        status = _extend(caller, targets[number], cpython.list_item(from_object(parts), number))
        if status != codes.QUEUED:
            release_buffers(request)
            free(allocation)
            return status
    request.handle = resumed or serial * REQUESTS_MAX + _take_slot(caller)
    slot_state = caller.slots[request.handle & SLOT_MASK]
    slot_state.handle = request.handle
    slot_state.history_len = request.prompt_len = request.history.length
    slot_state.missing_len = request.missing_len
    caller.sections = max(caller.sections, sections)
    push(state.queue, codes.OPEN_CALL, allocation)
    return int(slot_state.handle)


def queue_chunk(address: int, handle: int, tokens: PyObject) -> int:
    """Queue the last unread tokens of a borrowed prompt, as a list or a contiguous int32 array."""
    state = struct_at(ClientState, address)
    status = _admit(state)
    if status != codes.QUEUED:
        return status
    allocation = calloc(1, size_of(Chunk))
    if allocation == 0:
        return codes.OUT_OF_MEMORY
    chunk, slot_state = struct_at(Chunk, allocation), state.caller.slots[handle & SLOT_MASK]
    chunk.handle = handle
    status = _extend(state.caller, chunk.tokens, from_object(tokens))
    if slot_state.handle != handle or chunk.tokens.length > slot_state.missing_len:
        status = codes.UNKNOWN_HANDLE
    if status == codes.QUEUED:
        slot_state.missing_len -= chunk.tokens.length
        push(state.queue, codes.CHUNK_CALL, allocation)
    else:
        release(chunk.tokens)
        free(allocation)
    return status


def queue_other(address: int, kind: int, argument: int) -> int:
    state = struct_at(ClientState, address)
    caller = state.caller
    status = _admit(state)
    if status != codes.QUEUED:
        return status
    if kind == codes.FINISH_CALL:
        slot = argument & SLOT_MASK
        if argument == 0 or caller.slots[slot].handle != argument:
            return codes.UNKNOWN_HANDLE
        caller.slots[slot].handle = 0
        caller.free_slots[caller.free_count] = slot
        caller.free_count += 1
    caller.is_closed = kind == codes.CLOSE_CALL
    push(state.queue, kind, argument)
    return codes.QUEUED


class Entries(NamedTuple):
    propose: Callable[[int, Any, Any, Any], bytearray | None]
    run: Callable[[int, bool], bytearray | None]
    queue_step: Callable[[int, Any, Any, Any], int]
    queue_open: Callable[..., int]
    queue_chunk: Callable[[int, int, Any], int]
    queue_other: Callable[[int, int, int], int]


@functools.cache
def compile_entries() -> Entries:
    functions: list[Any] = [propose, run, queue_step, queue_open, queue_chunk, queue_other]
    return Entries(*map(compile_entry, functions))


@kernel
def _await_step(state: ClientState) -> bool:
    """Wait a bounded time for the step, and return whether it is over."""
    drain(state.owner, state.queue, SPIN)
    # Acquires, paired with the release in `step.end_step`.
    if not load_acquire(state.step, "is_over"):
        thread = cpython.drop_gil()
        drain(state.owner, state.queue, SLEEP)
        cpython.take_gil(thread)
    return bool(load_acquire(state.step, "is_over")) and not state.caller.is_closed


@kernel
def _hand_over(state: ClientState) -> int:
    state.caller.has_step = False
    drafts = state.step.packed_drafts
    return int(cpython.new_bytearray(drafts.span.address, drafts.length * WORD_BYTES))


@kernel
def _queue_step(state: ClientState, handles: int, new_tokens: int, k: int) -> int:
    caller, step = state.caller, state.step
    status = _admit(state)
    if status != codes.QUEUED:
        return status
    if caller.has_step:
        return codes.STEP_UNCOLLECTED
    step.called_ns = monotonic_ns()
    step.k = cpython.read_int(k)
    if not cpython.is_list(handles) or not 0 <= step.k <= limits.DRAFT_LEN_MAX:
        return codes.UNCOMMON_FORM
    step.number += 1
    step.batch = cpython.list_size(handles)
    status = _read_batch(caller, step, handles, new_tokens)
    if status != codes.QUEUED:
        return status
    step.sections = max(caller.sections, limits.PLAIN)
    if not reserve(step.packed_drafts, packed_words(step.batch, step.k, step.sections)):
        return codes.OUT_OF_MEMORY
    for index in range(step.batch):
        row = step.rows[index]
        caller.slots[row.handle & SLOT_MASK].history_len += row.token_count
    step.is_over, caller.has_step = 0, True
    push(state.queue, codes.STEP_CALL, address_of(step))
    return codes.QUEUED


@kernel
def _admit(state: ClientState) -> int:
    if state.caller.is_closed:
        return codes.CLOSED
    return codes.QUEUE_FULL if is_full(state.queue) else codes.QUEUED


@kernel
def _take_slot(caller: Caller) -> int:
    if caller.free_count == 0:
        caller.slots_used += 1
        return caller.slots_used - 1
    caller.free_count -= 1
    return caller.free_slots[caller.free_count]


@kernel
def _extend(caller: Caller, buffer: TokenBuffer, tokens: int) -> int:
    if cpython.is_list(tokens):
        count = cpython.list_size(tokens)
        status = _make_room(buffer, buffer.length, count)
        for index in range(0 if status else count):
            token = cpython.read_int(cpython.list_item(tokens, index))
            if not TOKEN_MIN <= token <= TOKEN_MAX:
                return codes.UNCOMMON_FORM
            words(buffer.span)[buffer.length + index] = token
    elif cpython.try_get_buffer(tokens, address_of(caller.array)):
        count = caller.array.size_bytes // WORD_BYTES
        status = _make_room(buffer, buffer.length, count)
        if status == codes.QUEUED:
            target = word_address(words(buffer.span), buffer.length)
            memory.copy_bytes(target, caller.array.data, count * WORD_BYTES)
        cpython.release_buffer(address_of(caller.array))
    else:
        return codes.UNCOMMON_FORM
    buffer.length += count
    return status


@kernel
def _make_room(buffer: TokenBuffer, history_len: int, count: int) -> int:
    if history_len + count > limits.HISTORY_LEN_MAX:
        return codes.HISTORY_TOO_LONG
    return codes.QUEUED if reserve(buffer, buffer.length + count) else codes.OUT_OF_MEMORY


@kernel
def _read_batch(caller: Caller, step: Step, handles: int, new_tokens: int) -> int:
    if cpython.is_list(new_tokens):
        if cpython.list_size(new_tokens) != step.batch:
            return codes.UNCOMMON_FORM
        return _read_rows(caller, step, handles, new_tokens)
    if not cpython.try_get_buffer(new_tokens, address_of(caller.array)):
        return codes.UNCOMMON_FORM
    status = codes.UNCOMMON_FORM
    if _is_token_matrix(caller.array, step.batch):
        status = _read_rows(caller, step, handles, 0)
    cpython.release_buffer(address_of(caller.array))
    return status


@kernel
def _read_rows(caller: Caller, step: Step, handles: int, lists: int) -> int:
    """Read each row's new tokens from `lists`, or from `caller.array` if that is 0."""
    new_tokens = step.new_tokens
    new_tokens.length = 0
    for index in range(step.batch):
        caller.refused_row = index
        handle = cpython.read_int(cpython.list_item(handles, index))
        if handle == cpython.NOT_AN_INT:
            return codes.UNCOMMON_FORM
        slot_state = caller.slots[handle & SLOT_MASK]
        if handle == 0 or slot_state.handle != handle:
            return codes.UNKNOWN_HANDLE
        if slot_state.last_step == step.number:
            return codes.REPEATED_HANDLE
        slot_state.last_step = step.number
        row = step.rows[index]
        row.handle, row.first_token = handle, new_tokens.length
        items = cpython.list_item(lists, index) if lists else 0
        status = _read_row(new_tokens, slot_state.history_len, caller.array, items, index)
        if status != codes.QUEUED:
            return status
        row.token_count = new_tokens.length - row.first_token
    return codes.QUEUED


@kernel
def _read_row(
    target: TokenBuffer, history_len: int, array: cpython.PyBuffer, items: int, row: int
) -> int:
    if items and not cpython.is_list(items):
        return codes.UNCOMMON_FORM
    count = cpython.list_size(items) if items else read_at(np.int64, array.shape + 8)
    while count and _read_token(array, items, row, count - 1) == PADDING:
        count -= 1
    status = _make_room(target, history_len, count)
    if status != codes.QUEUED:
        return status
    tokens, first = words(target.span), target.length
    for column in range(count):
        token = _read_token(array, items, row, column)
        if not TOKEN_MIN <= token <= TOKEN_MAX:
            return codes.UNCOMMON_FORM
        if token == PADDING:
            return codes.TOKEN_AFTER_PADDING
        tokens[np.uint64(first + column)] = token
    target.length += count
    return codes.QUEUED


@kernel
def _read_token(array: cpython.PyBuffer, items: int, row: int, column: int) -> int:
    """Read a token from the list `items`, or from the array's row if `items` is 0."""
    if items:
        return cpython.read_int(cpython.list_item(items, column))
    address = array.data + row * read_at(np.int64, array.strides)
    address += column * read_at(np.int64, array.strides + 8)
    return int(read_at(np.int32, address) if array.item_bytes == 4 else read_at(np.int64, address))


@kernel
def _is_token_matrix(array: cpython.PyBuffer, batch: int) -> bool:
    """Return whether the array has `batch` rows of int32 or int64, in native byte order."""
    if array.dimensions != 2 or array.strides == 0 or array.format == 0:
        return False
    return bool(
        read_at(np.int64, array.shape) == batch
        and read_at(np.int8, array.format) in _SIGNED_FORMATS
        and read_at(np.int8, array.format + 1) == 0
    )
