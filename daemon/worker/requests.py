"""A worker's requests and their memory."""

from ngramd.daemon.drafters.ngram.index import drop_index
from ngramd.daemon.drafters.suffix.indexing import index_bytes
from ngramd.daemon.drafters.suffix.requests import (
    REQUEST_BYTES,
    allocate_request,
    free_request,
    store_response,
)
from ngramd.daemon.drafters.suffix.state import SuffixRequest
from ngramd.daemon.worker.state import ServedRequest, WorkerState
from ngramd.shm.native.atomics import load_acquire
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import struct_at, words
from ngramd.shm.native.structs import WORD_BYTES
from ngramd.shm.native.token_buffer import grown_size, release, reserve
from ngramd.shm.wire.lane import Port, take_all
from ngramd.shm.wire.layout import Control, WorkerCounters


@kernel
def counters_of(state: WorkerState) -> WorkerCounters:
    control: Control = struct_at(Control, state.control)
    return control.workers[state.number].counters


@kernel
def open_request(state: WorkerState, request: ServedRequest, planned_len: int) -> None:
    close_request(state, request)
    request.is_open = True
    request.is_lost = request.is_scan_only = request.is_patient = False
    request.planned_len = planned_len
    counters_of(state).requests += 1


@kernel
def make_suffix(state: WorkerState, request: ServedRequest) -> bool:
    """Give a request that was just opened a blank SuffixRequest. False if memory ran out."""
    request.suffix = allocate_request()
    if request.suffix:
        counters_of(state).memory_bytes += REQUEST_BYTES
    else:
        _lose(state, request)
    return request.suffix != 0


@kernel
def suffix_of(request: ServedRequest) -> SuffixRequest:
    return struct_at(SuffixRequest, request.suffix)  # type: ignore[no-any-return]


@kernel
def close_request(state: WorkerState, request: ServedRequest) -> None:
    if request.is_open:
        _free(state, request)
        request.is_open = False
        counters_of(state).requests -= 1


@kernel
def append_tokens(state: WorkerState, request: ServedRequest, port: Port, count: int) -> None:
    """Move `count` tokens from the lane to the history."""
    history = request.history
    if history.length + count > history.span.size and not request.is_lost:
        _grow_history(state, request, max(history.length + count, request.planned_len))
    if request.is_lost:
        port.read += count
        return
    take_all(port, words(history.span), history.length, count)
    history.length += count
    if request.suffix:
        stored = store_response(state.workspace, suffix_of(request), history)
        counters_of(state).stored_tokens += stored


@kernel
def spare_bytes(state: WorkerState, limit_bytes: int) -> int:
    """Workers share the limit with no lock, so two that grow at once can pass it a little."""
    stations = struct_at(Control, state.control).workers
    for worker in range(state.workers):
        limit_bytes -= load_acquire(stations[worker].counters, "memory_bytes")
    return limit_bytes


@kernel
def _grow_history(state: WorkerState, request: ServedRequest, length: int) -> None:
    size = request.history.span.size
    fits = (grown_size(length) - size) * WORD_BYTES <= spare_bytes(state, state.limits.memory_bytes)
    if fits and reserve(request.history, length):
        request.is_scan_only = False  # A chance for the index to try again.
        counters_of(state).memory_bytes += (request.history.span.size - size) * WORD_BYTES
    else:
        _lose(state, request)


@kernel
def _lose(state: WorkerState, request: ServedRequest) -> None:
    _free(state, request)
    request.is_lost = True
    counters_of(state).memory_refusals += 1


@kernel
def _free(state: WorkerState, request: ServedRequest) -> None:
    freed_words = request.history.span.size + request.index.table.size
    counters_of(state).memory_bytes -= freed_words * WORD_BYTES
    release(request.history)
    drop_index(request.index)
    if request.suffix:
        counters_of(state).memory_bytes -= REQUEST_BYTES + index_bytes(suffix_of(request).index)
        free_request(suffix_of(request))
        request.suffix = 0
