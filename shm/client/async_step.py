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
from ngramd.shm.client.governor.costs import Shape
from ngramd.shm.client.governor.state import Plan
from ngramd.shm.client.histories import has_ended
from ngramd.shm.client.hybrid import note_differences, write_thresholds
from ngramd.shm.client.state import SLOT_MASK, ClientState, Owner, Step
from ngramd.shm.client.step import NO_WAIT, SLEEP, await_drafts, begin_step
from ngramd.shm.client.trust import begin_trust
from ngramd.shm.limits import REQUESTS_MAX, SCORED
from ngramd.shm.native.atomics import exchange, load_acquire, store_release
from ngramd.shm.native.compiler import compile_callback, kernel
from ngramd.shm.native.libc import futex_wait, monotonic_ns
from ngramd.shm.native.memory import (
    Span,
    address_of,
    clear_struct,
    copy_struct,
    copy_words,
    struct_at,
    words,
)
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.native.token_buffer import reserve
from ngramd.shm.wire.records import CONFIDENCE_SCALE

_RETRY_NS: Final = 20_000
# vLLM's adaptive verification sizes a step by the confidences of the step before. If an empty draft
# had none, the first draft of each run of good ones would not be verified.
_EMPTY_CONFIDENCE: Final = 0.3


@struct
class AsyncStep(Struct):
    """The caller fills the first part, and reads the second once it `is_done`."""

    state: int  # The address of the ClientState.
    position: int  # The step's position in the client's queue.
    batch: int
    k: int
    shape: Shape
    is_late: bool  # It runs some time after its tokens were sampled, so it cannot be timed.
    window: int  # How many of each history's last tokens `sampled` has.
    # Each row's count of new tokens, then each row's history length, then each row's window.
    sampled: Span
    # With a k above 0, each row's draft goes here as `k_max` int64 tokens, and is followed by as
    # many float32 confidences if the row has room. Unused positions repeat the last token.
    message: Span
    row_words: int
    k_max: int
    # These are for an engine with a draft head. The message then has thresholds, not confidences.
    head_len: int
    head_ns: int  # About how long the head takes. The step runs meanwhile.
    # Each row has `head_len_max` tokens and then as many float32 confidences. They are the head's
    # drafts from the step at `merged_position`, unless that is 0.
    head_drafts: Span
    head_len_max: int
    merged_position: int

    is_done: int
    rows_out_of_sync: int  # Their histories are no longer the engine's. Their handles are negated.
    rows_missed: int  # This and the next four are as in a Step.
    rows_refused: int
    late_workers: int
    workers_wanted: int
    checks_daemon: bool
    plan: Plan
    handles: Annotated[list[int], REQUESTS_MAX]  # 0 for a row that gets no drafts.
    # The caller gives each row's verified positions in `lengths`. See `Row` for what comes back.
    lengths: Annotated[list[Int32], REQUESTS_MAX]
    mixed_lengths: Annotated[list[Int32], REQUESTS_MAX]


def run_async_step(address: int) -> None:
    """Carry out an async step. They must be run in the order in which they were queued."""
    async_step = struct_at(AsyncStep, address)
    state = struct_at(ClientState, async_step.state)
    owner, queue, called_ns = state.owner, state.queue, monotonic_ns()
    async_step.rows_out_of_sync = async_step.rows_refused = 0
    async_step.late_workers = async_step.workers_wanted = 0
    async_step.rows_missed = async_step.batch
    clear_struct(async_step.plan)
    for index in range(async_step.batch if async_step.k else 0):
        _pad_row(async_step, index)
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
    if owner.has_head:
        _take_head_drafts(owner, step, async_step)
    if not reserve(step.new_tokens, batch * async_step.window):
        return
    if not reserve(step.packed_drafts, drafts.packed_words(batch, async_step.k, SCORED)):
        return
    step.number += 1
    step.k, step.sections = async_step.k, SCORED
    copy_struct(step.shape, async_step.shape)
    clear_struct(step.plan)
    if owner.has_head:
        _enter_head_step(owner, step, async_step)
    _read_rows(owner, step, async_step)
    owner.governor.ended_ns *= not async_step.is_late
    owner.governor.woke_ns *= not async_step.is_late
    begin_step(owner, address_of(step))
    while not await_drafts(owner, SLEEP):
        pass
    owner.governor.ended_ns *= not async_step.is_late
    copy_struct(async_step.plan, step.plan)
    for row in range(step.batch if step.k else 0):
        _write_row(owner, step, row, async_step)
    async_step.rows_missed, async_step.rows_refused = step.rows_missed, step.rows_refused
    async_step.checks_daemon = step.checks_daemon
    async_step.late_workers, async_step.workers_wanted = step.late_workers, step.workers_wanted


@kernel
def _take_head_drafts(owner: Owner, step: Step, async_step: AsyncStep) -> None:
    """Call this while `step` still holds the drafts of the step before."""
    if owner.trust.head_rates[0] == 0:
        begin_trust(owner.trust)
    if 0 < async_step.merged_position == owner.last_async_position:
        note_differences(owner, step, words(async_step.head_drafts), async_step.head_len_max)


@kernel
def _enter_head_step(owner: Owner, step: Step, async_step: AsyncStep) -> None:
    """Tell the governor which positions and how much time are the head's, and not its to choose."""
    owner.last_async_position, owner.last_head_len = async_step.position, step.head_len
    step.head_len = owner.governor.head_len = async_step.head_len
    owner.governor.hidden_ns = async_step.head_ns
    for index in range(async_step.batch):
        step.shape.head_positions += min(async_step.lengths[index], owner.last_head_len)
    step.shape.verified = max(step.shape.verified - step.shape.head_positions, 0)


@kernel
def _read_rows(owner: Owner, step: Step, async_step: AsyncStep) -> None:
    sampled, window = words(async_step.sampled), async_step.window
    step.batch = 0
    for index in range(async_step.batch):
        handle, count = async_step.handles[index], sampled[index]
        request, verified = owner.requests[handle & SLOT_MASK], async_step.lengths[index]
        async_step.lengths[index] = async_step.mixed_lengths[index] = 0
        if handle == 0 or request.handle != handle or request.is_out_of_sync or count <= 0:
            continue
        history_len = request.history.length - request.prediction_len + count
        is_in_sync = history_len == sampled[async_step.batch + index]
        if count > window or not (is_in_sync or has_ended(request) or request.is_refused):
            request.is_out_of_sync, async_step.handles[index] = True, -handle
            async_step.rows_out_of_sync += 1
            continue
        row = step.rows[step.batch]
        row.handle, row.async_row, row.verified = handle, index, verified
        row.first_token, row.token_count = index * window, count
        first = _window_end(async_step, index) - count
        copy_words(sampled, first, words(step.new_tokens.span), row.first_token, count)
        step.batch += 1


@kernel
def _window_end(async_step: AsyncStep, index: int) -> int:
    return 2 * async_step.batch + (index + 1) * async_step.window


@kernel
def _pad_row(async_step: AsyncStep, index: int) -> None:
    """Write an empty draft. On a CPU the engine may have left -1 in a token's high word."""
    message, first = words(async_step.message), index * async_step.row_words
    last_token = max(words(async_step.sampled)[_window_end(async_step, index) - 1], 0)
    for position in range(async_step.k_max):
        message[first + 2 * position], message[first + 2 * position + 1] = last_token, 0
    bits = np.float32(0 if async_step.head_len else _EMPTY_CONFIDENCE).view(np.int32)
    message[first + 2 * async_step.k_max : first + async_step.row_words] = bits


@kernel
def _write_row(owner: Owner, step: Step, row: int, async_step: AsyncStep) -> None:
    packed, message = words(step.packed_drafts.span), words(async_step.message)
    index, length = step.rows[row].async_row, packed[drafts.length_index(row)]
    async_step.lengths[index] = step.rows[row].length
    async_step.mixed_lengths[index] = step.rows[row].mixed_length
    first, source = index * async_step.row_words, drafts.token_index(step.batch, step.k, row)
    for position in range(length):
        message[first + 2 * position] = packed[source + position]
    if step.head_len:
        write_thresholds(owner, step, row, message, first + 2 * async_step.k_max)
    elif length and async_step.row_words > 2 * async_step.k_max:
        first, source = (
            first + 2 * async_step.k_max,
            drafts.confidence_index(step.batch, step.k, row),
        )
        for position in range(async_step.k_max):
            confidence = packed[source + position] if position < length else 0
            message[first + position] = np.float32(confidence / CONFIDENCE_SCALE).view(np.int32)
