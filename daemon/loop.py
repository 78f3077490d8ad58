"""A worker's loop: steps first, then indexing, then waiting. It never returns to Python."""

from collections.abc import Callable
from typing import Final

from numba.core.types import int64

from ngramd.daemon.idling import idle
from ngramd.daemon.indexer import index_slice
from ngramd.daemon.serving import disown_lane, has_news, serve_lane
from ngramd.daemon.state import WorkerState
from ngramd.shm.doorbell import end_nap, note_cpu
from ngramd.shm.layout import MADV_POPULATE_WRITE, Control
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.native.atomics import store_release
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.libc import madvise
from ngramd.shm.native.memory import struct_at

_MAPPED_SLICE_BYTES: Final = 1 << 16


def compile_loop() -> Callable[[int], None]:
    return compile_entry(_serve_forever, int64, nogil=True)


def _serve_forever(address: int) -> None:
    state = struct_at(WorkerState, address)
    block = struct_at(Control, state.control).workers[state.number]
    end_nap(block.doorbell)  # Our predecessor may have died in its sleep.
    for seat in range(CLIENTS_MAX):
        disown_lane(state.lanes[seat])
    last_seat = 0
    while True:
        store_release(block.counters, "heartbeat", block.counters.heartbeat + 1)
        note_cpu(block.doorbell)
        for seat in range(CLIENTS_MAX):
            if has_news(state.lanes[seat]):
                serve_lane(state, seat)
                last_seat = seat
        has_requests = block.counters.requests > 0
        if block.has_requests != has_requests:
            store_release(block, "has_requests", has_requests)
        # One slice even when busy, or steps that never pause would be scanned for ever.
        if not (index_slice(state) or _map_corpus_slice(state)):
            idle(state, block.doorbell, last_seat)


@kernel
def _map_corpus_slice(state: WorkerState) -> bool:
    """Once the corpus is in use, take its page faults between steps. False if none is left."""
    corpus = state.workspace.sources.corpus
    size_bytes = min(_MAPPED_SLICE_BYTES, corpus.size_bytes - state.corpus_bytes_mapped)
    if not state.is_corpus_used or size_bytes == 0:
        return False
    madvise(corpus.header + state.corpus_bytes_mapped, size_bytes, MADV_POPULATE_WRITE)
    state.corpus_bytes_mapped += size_bytes
    return True
