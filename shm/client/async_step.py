"""Run a step that was queued before its tokens were sampled, when a device's stream reaches it.

`run_async_step` is that stream's host function. So it makes no call to the device or to Python,
waits for nothing past its deadline, and cannot raise. It leaves its failures in the `AsyncStep`.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Final

import numpy as np

from ngramd.shm.client import drafts
from ngramd.shm.client.call_queue import carry_out_next, drain
from ngramd.shm.client.histories import has_ended
from ngramd.shm.client.state import SLOT_MASK, ClientState, Owner, Step
from ngramd.shm.client.step import NO_WAIT, SLEEP, await_drafts, begin_step
from ngramd.shm.limits import PADDING, REQUESTS_MAX, SCORED
from ngramd.shm.native.atomics import exchange, load_acquire, store_release
from ngramd.shm.native.compiler import compile_callback, kernel
from ngramd.shm.native.libc import futex_wait, monotonic_ns
from ngramd.shm.native.memory import Span, address_of, copy_words, struct_at, words
from ngramd.shm.native.structs import Struct, struct
from ngramd.shm.native.token_buffer import reserve
from ngramd.shm.wire.records import CONFIDENCE_SCALE

_RETRY_NS: Final = 20_000


@struct
class AsyncStep(Struct):
    """The caller fills the first part, and reads the second once it `is_done`."""

    state: int  # The address of the ClientState.
    position: int  # The step's position in the client's queue.
    batch: int
    k: int
    k_max: int
    # Each row's history length, then each row's count of new tokens, then k_max + 1 tokens per row.
    sampled: Span
    tokens: Span  # The drafts go here, k_max per row. With a k of 0 it is left alone.
    confidences: Span  # Their confidences go here, as float32. It may be empty.

    is_done: int
    rows_out_of_sync: int  # Their histories are no longer the engine's. Their handles are negated.
    rows_missed: int  # This and the next three are as in a Step.
    rows_refused: int
    late_workers: int
    workers_wanted: int
    handles: Annotated[list[int], REQUESTS_MAX]  # 0 for a row that gets no drafts.


def run_async_step(address: int) -> None:
    """Carry out an async step. They must be run in the order in which they were queued."""
    async_step = struct_at(AsyncStep, address)
    state = struct_at(ClientState, async_step.state)
    owner, queue, called_ns = state.owner, state.queue, monotonic_ns()
    async_step.rows_out_of_sync = async_step.rows_refused = 0
    async_step.late_workers = async_step.workers_wanted = 0
    async_step.rows_missed = async_step.batch
    if async_step.k:
        words(async_step.tokens)[: async_step.batch * async_step.k_max] = PADDING
        words(async_step.confidences)[: async_step.batch * async_step.k_max] = 0
    if _become_owner(owner, called_ns + owner.wait_policy.wait_ns_max):
        while queue.done < async_step.position:
            carry_out_next(owner, queue)
        if queue.done == async_step.position:  # Otherwise it was called off.
            state.step.called_ns = called_ns
            _run_step(owner, state.step, async_step)
            store_release(queue, "done", async_step.position + 1)
        store_release(owner, "is_taken", 0)
    # If it was not carried out, its requests go out of sync, and are resumed after the next step.
    store_release(queue, "passed", max(queue.passed, async_step.position + 1))
    # The engine may go idle now, so drain here. A second pass takes calls queued during the first.
    for _ in range(2):
        if load_acquire(queue, "last_async_step") == async_step.position:
            drain(owner, queue, NO_WAIT)
    store_release(async_step, "is_done", 1)


@functools.cache
def compile_async_step() -> tuple[Callable[[int], None], int]:
    """Return the compiled `run_async_step`, and the address at which C code can call it."""
    return compile_callback(run_async_step)


@kernel
def _become_owner(owner: Owner, deadline_ns: int) -> bool:
    while exchange(owner, "is_taken", 1):
        if monotonic_ns() >= deadline_ns:
            return False
        futex_wait(address_of(owner), 1, _RETRY_NS)  # This only sleeps: nobody wakes it.
    return True


@kernel
def _run_step(owner: Owner, step: Step, async_step: AsyncStep) -> None:
    batch = async_step.batch
    if not reserve(step.new_tokens, batch * (async_step.k_max + 1)):
        return
    if not reserve(step.packed_drafts, drafts.packed_words(batch, async_step.k, SCORED)):
        return
    step.number += 1
    step.k, step.sections = async_step.k, SCORED
    _read_rows(owner, step, async_step)
    begin_step(owner, address_of(step))
    while not await_drafts(owner, SLEEP):
        pass
    _write_drafts(step, async_step)
    async_step.rows_missed, async_step.rows_refused = step.rows_missed, step.rows_refused
    async_step.late_workers, async_step.workers_wanted = step.late_workers, step.workers_wanted


@kernel
def _read_rows(owner: Owner, step: Step, async_step: AsyncStep) -> None:
    sampled, width = words(async_step.sampled), async_step.k_max + 1
    step.batch = 0
    for index in range(async_step.batch):
        handle, count = async_step.handles[index], min(sampled[async_step.batch + index], width)
        request = owner.requests[handle & SLOT_MASK]
        if handle == 0 or request.handle != handle or request.is_out_of_sync or count <= 0:
            continue
        is_in_sync = request.history.length - request.prediction_len + count == sampled[index]
        if not (is_in_sync or has_ended(request) or request.is_refused):
            request.is_out_of_sync, async_step.handles[index] = True, -handle
            async_step.rows_out_of_sync += 1
            continue
        row = step.rows[step.batch]
        row.handle, row.async_row = handle, index
        row.first_token, row.token_count = index * width, count
        first = 2 * async_step.batch + row.first_token
        copy_words(sampled, first, words(step.new_tokens.span), row.first_token, count)
        step.batch += 1


@kernel
def _write_drafts(step: Step, async_step: AsyncStep) -> None:
    packed = words(step.packed_drafts.span)
    for row in range(step.batch):
        length = packed[drafts.length_index(row)]
        source = drafts.token_index(step.batch, step.k, row)
        first = step.rows[row].async_row * async_step.k_max
        copy_words(packed, source, words(async_step.tokens), first, length)
        for position in range(length if async_step.confidences.size else 0):
            confidence = packed[drafts.confidence_index(step.batch, step.k, row) + position]
            bits = np.float32(confidence / CONFIDENCE_SCALE).view(np.int32)
            words(async_step.confidences)[first + position] = bits
