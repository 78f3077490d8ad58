"""Keep a worker's requests: their histories, responses, drafters' work and memory.

Anything that fails for lack of memory is tried again at the request's next step.
"""

import ctypes
from typing import Final

from ngramd.daemon.corpus.store.storing import finish_response, store_tokens
from ngramd.daemon.drafters import dispatch
from ngramd.daemon.drafters.interface import OWN_BYTES_MAX, Turn
from ngramd.daemon.worker.state import ServedRequest, Sharing, WorkerState
from ngramd.shm.limits import HISTORY_LEN_MAX, PADDING
from ngramd.shm.namespaces import KEY_WORDS
from ngramd.shm.native.atomics import load_acquire
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import calloc, explicit_bzero, free, madvise
from ngramd.shm.native.linux import MADV_POPULATE_WRITE
from ngramd.shm.native.memory import address_of, clear, clear_struct, copy_struct, struct_at, words
from ngramd.shm.native.structs import WORD_BYTES
from ngramd.shm.native.token_buffer import (
    grow_and_wipe,
    grown_size,
    release,
    reserve,
    wipe_and_release,
)
from ngramd.shm.wire.lane import Port, take_all
from ngramd.shm.wire.layout import Control, WorkerCounters
from ngramd.shm.wire.records import LOST, RESEND, Opening, Reply

CATCH_UP_LEN_MAX: Final = 256  # A drafter that lags by no more catches up within a step.
_UNSTORED_LEN_MAX: Final = 128  # More new tokens than this are stored at once, not deferred.
# Indexes stop growing at this share of the memory limit, to leave room for histories. Without its
# index a request's draft is slow, but without its history the draft is empty.
_WORK_PERCENT_MAX: Final = 75
_MAPPED_SLICE_BYTES: Final = 1 << 16
_SHARING_BYTES: Final = ctypes.sizeof(Sharing)


@kernel
def counters_of(state: WorkerState) -> WorkerCounters:
    control: Control = struct_at(Control, state.control)
    return control.workers[state.number].counters


@kernel
def open_request(state: WorkerState, request: ServedRequest, opening: Opening) -> bool:
    """Open a request, closing the slot's previous one. Return False if its options are refused."""
    close_request(state, request)
    counters_of(state).requests += 1
    request.is_open, request.is_lost, request.is_blocking = True, False, opening.is_blocking
    request.is_starved = False
    request.received_len, request.stored_len = opening.missing_len, opening.prompt_len
    shown = request.shown
    clear_struct(shown)
    shown.drafter = opening.drafter
    shown.workspace = state.drafters[opening.drafter].workspace
    shown.prompt_len, shown.planned_len = opening.prompt_len, opening.history_len
    shown.missing_len, shown.has_prediction = opening.missing_len, opening.has_prediction
    has_memory = _share(state, request, opening)
    if not dispatch.open(shown.drafter, shown, address_of(opening.options)):
        return False
    if has_memory and _make_room(state, request, opening.history_len):
        shown.history.length = opening.missing_len
    else:
        _lose(state, request)
    return True


@kernel
def _share(state: WorkerState, request: ServedRequest, opening: Opening) -> bool:
    """Set up the request's namespace and base, if it has any. Return False if memory ran out."""
    if opening.namespace.size == 0 and not opening.has_base:
        return True
    state.is_corpus_used = True
    request.sharing = calloc(1, _SHARING_BYTES)
    if request.sharing == 0:
        return False
    sharing, shown = struct_at(Sharing, request.sharing), request.shown
    sharing.response.id, sharing.response.began_ms = opening.response_id, opening.began_ms
    copy_struct(sharing.namespace, opening.namespace)
    for index in range(KEY_WORDS):
        sharing.base.words[index] = opening.base_key[index]
    request.stores = opening.namespace.size != 0
    shown.namespace = address_of(sharing.namespace if request.stores else sharing.base)
    shown.base = address_of(sharing.base) if request.stores and opening.has_base else 0
    return True


@kernel
def complete_request(state: WorkerState, request: ServedRequest) -> None:
    """Close a request whose whole response has arrived, and mark that complete in the corpus."""
    if request.stores:
        _offer_tokens(state, request)  # Even with no new tokens: earlier ones may not have fit.
        sharing = struct_at(Sharing, request.sharing)
        length = request.shown.history.length - request.shown.prompt_len
        finish_response(state.writer, sharing.namespace, sharing.response, length)
    close_request(state, request)


@kernel
def close_request(state: WorkerState, request: ServedRequest) -> None:
    if request.is_open:
        _free(state, request)
        request.is_open = False
        counters_of(state).requests -= 1


@kernel
def append_tokens(
    state: WorkerState, request: ServedRequest, port: Port, count: int, is_hurried: bool
) -> bool:
    """Move `count` tokens from the lane to the history. Return False if they are malformed."""
    shown = request.shown
    history = shown.history
    request.received_len += count
    if not request.is_open or request.received_len > HISTORY_LEN_MAX:
        return False
    if not is_hurried:  # Storing now makes the draft independent of whether deferred work ran.
        store_response(state, request)
    is_full = request.received_len > history.span.size and not request.is_lost
    if is_full and not _make_room(state, request, request.received_len):
        _lose(state, request)
    if request.is_lost:
        port.read += count
        return True
    tokens, start = words(history.span), history.length
    take_all(port, tokens, start, count)
    for position in range(max(start, request.stored_len), start + count if request.stores else 0):
        if tokens[position] == PADDING:
            return False
    history.length += count
    dispatch.note_tokens(shown.drafter, shown)
    if unstored_len(request) > _UNSTORED_LEN_MAX:
        store_response(state, request)
    return True


@kernel
def prepend_tokens(request: ServedRequest, port: Port, count: int) -> bool:
    """Move a chunk from the lane to the history's missing start. Return False if malformed."""
    shown = request.shown
    if not request.is_open or count > shown.missing_len:
        return False
    shown.missing_len -= count
    if request.is_lost:
        port.read += count
    else:
        take_all(port, words(shown.history.span), shown.missing_len, count)
    return True


@kernel
def prepare_slice(state: WorkerState, request: ServedRequest, k: int) -> bool:
    """Do a slice of the work that a blocking request waits for. Return False if none is left."""
    if request.is_lost:
        return False
    shown = request.shown
    if k and dispatch.lag(shown.drafter, shown) > CATCH_UP_LEN_MAX and work(state, request):
        return True
    return shown.namespace != 0 and map_corpus_slice(state)


@kernel
def catch_up(state: WorkerState, request: ServedRequest, turn: Turn) -> bool:
    """Do what cannot wait until after the reply. Return whether the drafter is to be asked."""
    if request.is_lost:
        return False
    if turn.k == 0:
        if request.is_blocking:  # With no draft to make, it waits for its tokens to be stored.
            store_response(state, request)
        return False
    shown = request.shown
    lag = 0 if turn.is_hurried else dispatch.lag(shown.drafter, shown)
    if lag <= CATCH_UP_LEN_MAX or request.is_blocking:
        while lag and work(state, request):
            lag = dispatch.lag(shown.drafter, shown)
    return True


@kernel
def draft(state: WorkerState, request: ServedRequest, turn: Turn, reply: Reply) -> None:
    shown = request.shown
    reply.length = 0
    if request.is_lost:
        # Reserve the memory now, or every lost request would be resent for the same free bytes.
        reply.kind = RESEND if _make_room(state, request, request.received_len) else LOST
        return
    reply.kind = state.drafters[shown.drafter].reply_kind
    if turn.k:
        reply.length = dispatch.draft(shown.drafter, shown, turn, reply)


@kernel
def map_corpus_slice(state: WorkerState) -> bool:
    """Pre-fault a slice of the corpus, once it is in use. Return False if none is left."""
    if not state.is_corpus_used:
        return False
    corpus = state.writer.corpus
    size_bytes = min(_MAPPED_SLICE_BYTES, corpus.size_bytes - state.corpus_bytes_mapped)
    if size_bytes:
        madvise(corpus.ring + state.corpus_bytes_mapped, size_bytes, MADV_POPULATE_WRITE)
        state.corpus_bytes_mapped += size_bytes
    return size_bytes > 0


@kernel
def unstored_len(request: ServedRequest) -> int:
    return max(request.shown.history.length - request.stored_len, 0) if request.stores else 0


@kernel
def store_response(state: WorkerState, request: ServedRequest) -> None:
    """Put the response's new tokens into the corpus."""
    if unstored_len(request):
        _offer_tokens(state, request)


@kernel
def _offer_tokens(state: WorkerState, request: ServedRequest) -> None:
    history, sharing = request.shown.history, struct_at(Sharing, request.sharing)
    tokens, first, stop = words(history.span), request.shown.prompt_len, history.length
    request.stored_len = stop
    stored = store_tokens(state.writer, sharing.namespace, sharing.response, tokens, first, stop, 0)
    counters_of(state).stored_tokens += stored


@kernel
def has_work(request: ServedRequest) -> bool:
    shown = request.shown
    return request.is_open and not request.is_lost and bool(dispatch.has_work(shown.drafter, shown))


@kernel
def work(state: WorkerState, request: ServedRequest) -> bool:
    """Do a slice of the drafter's work. Return False if there is not enough memory for it."""
    shown, granted_bytes = request.shown, 0
    while True:
        wanted_bytes: int = dispatch.work(shown.drafter, shown, granted_bytes)
        if wanted_bytes == 0 or granted_bytes:
            break
        if wanted_bytes > _spare_bytes(state, state.limits.memory_bytes * _WORK_PERCENT_MAX // 100):
            break
        granted_bytes = wanted_bytes
    if wanted_bytes and not request.is_starved:
        counters_of(state).memory_refusals += 1
    request.is_starved = wanted_bytes != 0
    if granted_bytes:
        _count_memory(state, request)
    return wanted_bytes == 0


@kernel
def _make_room(state: WorkerState, request: ServedRequest, length: int) -> bool:
    history = request.shown.history
    if length > history.span.size:
        growth_bytes = (grown_size(length) - history.span.size) * WORD_BYTES
        if growth_bytes > _spare_bytes(state, state.limits.memory_bytes):
            return False
        if not (grow_and_wipe(history, length) if request.stores else reserve(history, length)):
            return False
    _count_memory(state, request)
    return True


@kernel
def _spare_bytes(state: WorkerState, limit_bytes: int) -> int:
    """Return the bytes left. There is no lock, so workers that grow at once can overshoot."""
    worker_slots = struct_at(Control, state.control).workers
    for worker in range(state.workers):
        limit_bytes -= load_acquire(worker_slots[worker].counters, "memory_bytes")
    return limit_bytes


@kernel
def _count_memory(state: WorkerState, request: ServedRequest) -> None:
    shown = request.shown
    size_bytes = shown.history.span.size * WORD_BYTES + (_SHARING_BYTES if request.sharing else 0)
    if not request.is_lost:
        size_bytes += dispatch.size_bytes(shown.drafter, shown)
    counters_of(state).memory_bytes += size_bytes - request.counted_bytes
    request.counted_bytes = size_bytes


@kernel
def _lose(state: WorkerState, request: ServedRequest) -> None:
    _free(state, request)
    counters_of(state).memory_refusals += 1


@kernel
def _free(state: WorkerState, request: ServedRequest) -> None:
    shown = request.shown
    if not request.is_lost:
        store_response(state, request)
        dispatch.free(shown.drafter, shown)
    if request.sharing:  # Leave no copy on the heap, as the namespace may be forgotten later.
        wipe_and_release(shown.history)
        explicit_bzero(request.sharing, _SHARING_BYTES)
        clear(address_of(shown.own), OWN_BYTES_MAX)
    release(shown.history)
    free(request.sharing)
    request.sharing = shown.namespace = shown.base = 0
    request.is_lost, request.stores = True, False
    _count_memory(state, request)
