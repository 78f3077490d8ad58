"""A worker's requests: their memory, and the queue of those that wait to be indexed."""

from typing import Final

from ngramd.daemon.ngram.drafter import wants_indexing
from ngramd.daemon.ngram.index import drop_index, extend_index, may_need_table
from ngramd.daemon.state import ServedRequest, WorkerState
from ngramd.shm.lane import LaneEnd, take_all
from ngramd.shm.layout import WORD_BYTES, Control, WorkerCounters
from ngramd.shm.native.atomics import load_acquire
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, struct_at, words
from ngramd.shm.token_buffer import grown_size, release, reserve

SLICE_LEN: Final = 64  # Tokens indexed between two looks at the lanes: about a microsecond.
# Indexes stop at this much of the limit: without one a draft is slow, without a history empty.
_INDEX_PERCENT_MAX: Final = 75


@kernel
def counters_of(state: WorkerState) -> WorkerCounters:
    control: Control = struct_at(Control, state.control)
    return control.workers[state.number].counters


@kernel
def open_request(state: WorkerState, request: ServedRequest, prompt_len: int) -> None:
    close_request(state, request)
    request.is_open = True
    request.is_lost = request.is_scan_only = False
    request.prompt_len = prompt_len
    counters_of(state).requests += 1


@kernel
def close_request(state: WorkerState, request: ServedRequest) -> None:
    if request.is_open:
        _free(state, request)
        request.is_open = False
        counters_of(state).requests -= 1


@kernel
def append_tokens(state: WorkerState, request: ServedRequest, end: LaneEnd, count: int) -> None:
    """Move `count` tokens from the lane to the history."""
    history = request.history
    if history.length + count > history.span.size and not request.is_lost:
        _grow_history(state, request, max(history.length + count, request.prompt_len))
    if request.is_lost:
        end.read += count
        return
    take_all(end, words(history.span), history.length, count)
    history.length += count
    if not request.is_queued and _has_work(request):
        _enqueue(state, request)


@kernel
def index_slice(state: WorkerState) -> bool:
    """Index a little of the request that has waited longest. False if none waits."""
    if state.first_queued == 0:
        return False
    request = struct_at(ServedRequest, state.first_queued)
    history, index = request.history, request.index
    if _has_work(request):
        cells = index.table.size
        stop_end = min(history.length, index.ends_indexed + SLICE_LEN)
        planned_len = max(history.length, request.prompt_len)
        cells_max = cells
        if may_need_table(index, SLICE_LEN):
            cells_max += _spare_words(state, state.limits.memory_bytes * _INDEX_PERCENT_MAX // 100)
        if not extend_index(index, words(history.span), stop_end, planned_len, cells_max):
            request.is_scan_only = True
            counters_of(state).memory_refusals += 1
        counters_of(state).memory_bytes += (index.table.size - cells) * WORD_BYTES
    if not _has_work(request):
        request.is_queued = False
        state.first_queued = request.next_queued
        counters_of(state).unindexed_requests -= 1
    return True


@kernel
def _has_work(request: ServedRequest) -> bool:
    return wants_indexing(request.index, request.history.length) and not request.is_scan_only


@kernel
def _enqueue(state: WorkerState, request: ServedRequest) -> None:
    request.is_queued = True
    request.next_queued = 0
    if state.first_queued:
        struct_at(ServedRequest, state.last_queued).next_queued = address_of(request)
    else:
        state.first_queued = address_of(request)
    state.last_queued = address_of(request)
    counters_of(state).unindexed_requests += 1


@kernel
def _grow_history(state: WorkerState, request: ServedRequest, length: int) -> None:
    size = request.history.span.size
    fits = grown_size(length) - size <= _spare_words(state, state.limits.memory_bytes)
    if fits and reserve(request.history, length):
        request.is_scan_only = False  # A chance for the index to try again.
        counters_of(state).memory_bytes += (request.history.span.size - size) * WORD_BYTES
    else:
        _free(state, request)
        request.is_lost = True
        counters_of(state).memory_refusals += 1


@kernel
def _spare_words(state: WorkerState, limit_bytes: int) -> int:
    """Workers share the limit with no lock, so two that grow at once can pass it a little."""
    blocks = struct_at(Control, state.control).workers
    for worker in range(state.workers):
        limit_bytes -= load_acquire(blocks[worker].counters, "memory_bytes")
    return limit_bytes // WORD_BYTES


@kernel
def _free(state: WorkerState, request: ServedRequest) -> None:
    freed_words = request.history.span.size + request.index.table.size
    counters_of(state).memory_bytes -= freed_words * WORD_BYTES
    release(request.history)
    drop_index(request.index)
