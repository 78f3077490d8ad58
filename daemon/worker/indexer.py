"""Index histories and map the corpus between steps, a slice at a time, so as to delay nobody."""

from typing import Final

from ngramd.daemon.corpus.counting import SLICE_LEN
from ngramd.daemon.drafters.ngram.drafter import wants_indexing
from ngramd.daemon.drafters.ngram.index import extend_index, may_need_table
from ngramd.daemon.drafters.suffix.indexing import (
    extend_table,
    index_bytes,
    needs_table,
    replace_table,
    uncounted_len,
)
from ngramd.daemon.worker.requests import counters_of, spare_bytes, suffix_of
from ngramd.daemon.worker.state import ServedRequest, WorkerState
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import madvise
from ngramd.shm.native.linux import MADV_POPULATE_WRITE
from ngramd.shm.native.memory import address_of, struct_at, words
from ngramd.shm.native.structs import WORD_BYTES

_CATCH_UP_LEN_MAX: Final = 256  # So many are indexed within a step, for the `suffix` drafter.
# Indexes stop at this much of the limit: without one a draft is slow, without a history empty.
_INDEX_PERCENT_MAX: Final = 75
_MAPPED_SLICE_BYTES: Final = 1 << 16


@kernel
def queue_if_behind(state: WorkerState, request: ServedRequest) -> None:
    if request.is_queued or not _has_work(request):
        return
    request.is_queued = True
    request.next_queued = 0
    if state.first_queued:
        struct_at(ServedRequest, state.last_queued).next_queued = address_of(request)
    else:
        state.first_queued = address_of(request)
    state.last_queued = address_of(request)
    counters_of(state).unindexed_requests += 1


@kernel
def index_slice(state: WorkerState) -> bool:
    """Index a little of the request that has waited longest. False if none waits."""
    if state.first_queued == 0:
        return False
    request = struct_at(ServedRequest, state.first_queued)
    if _has_work(request):
        _index_some(state, request)
    if not _has_work(request):
        request.is_queued = False
        state.first_queued = request.next_queued
        counters_of(state).unindexed_requests -= 1
    return True


@kernel
def map_corpus_slice(state: WorkerState) -> bool:
    """Once the corpus is in use, take its page faults ahead of the steps. False if none is left."""
    corpus = state.workspace.sources.corpus
    size_bytes = min(_MAPPED_SLICE_BYTES, corpus.size_bytes - state.corpus_bytes_mapped)
    if not state.is_corpus_used or size_bytes == 0:
        return False
    madvise(corpus.header + state.corpus_bytes_mapped, size_bytes, MADV_POPULATE_WRITE)
    state.corpus_bytes_mapped += size_bytes
    return True


@kernel
def prepare_slice(state: WorkerState, request: ServedRequest, k: int) -> bool:
    """Do a little of what a patient `suffix` request waits for. False if nothing is left."""
    if k and is_far_behind(request):
        _index_some(state, request)
        return True
    return suffix_of(request).namespace.size > 0 and map_corpus_slice(state)


@kernel
def is_far_behind(request: ServedRequest) -> bool:
    """For a `suffix` request: whether indexing it all now would hold up others' steps."""
    behind = uncounted_len(suffix_of(request).index, request.history.length)
    return behind > _CATCH_UP_LEN_MAX and not request.is_scan_only


@kernel
def catch_up(state: WorkerState, request: ServedRequest) -> None:
    while suffix_of(request).index.length < request.history.length and not request.is_scan_only:
        _index_some(state, request)


@kernel
def _has_work(request: ServedRequest) -> bool:
    if request.is_scan_only:
        return False
    if request.suffix:
        # Only whole slices, so that a draft does not depend on how its prompt's chunks came.
        return request.history.length - suffix_of(request).index.length >= SLICE_LEN
    return wants_indexing(request.index, request.history.length)


@kernel
def _index_some(state: WorkerState, request: ServedRequest) -> None:
    if not (_index_suffix(state, request) if request.suffix else _index_ngram(state, request)):
        request.is_scan_only = True
        counters_of(state).memory_refusals += 1


@kernel
def _index_ngram(state: WorkerState, request: ServedRequest) -> bool:
    history, index = request.history, request.index
    cells = cells_max = index.table.size
    if may_need_table(index, SLICE_LEN):
        cells_max += _spare_index_bytes(state) // WORD_BYTES
    stop_end = min(history.length, index.ends_indexed + SLICE_LEN)
    planned_len = max(history.length, request.planned_len)
    fits = extend_index(index, words(history.span), stop_end, planned_len, cells_max)
    counters_of(state).memory_bytes += (index.table.size - cells) * WORD_BYTES
    return fits


@kernel
def _index_suffix(state: WorkerState, request: ServedRequest) -> bool:
    history, index = request.history, suffix_of(request).index
    if needs_table(index, history.length):
        size_bytes = index_bytes(index)
        planned_len = max(history.length, request.planned_len)
        if not replace_table(index, planned_len, size_bytes + _spare_index_bytes(state)):
            return False
        counters_of(state).memory_bytes += index_bytes(index) - size_bytes
    extend_table(index, state.workspace.tally, words(history.span), history.length)
    return True


@kernel
def _spare_index_bytes(state: WorkerState) -> int:
    return spare_bytes(state, state.limits.memory_bytes * _INDEX_PERCENT_MAX // 100)
