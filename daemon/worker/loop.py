"""A worker's loop: steps first, then indexing, then waiting. It never returns to Python."""

from collections.abc import Callable

from ngramd.daemon.worker.idling import idle
from ngramd.daemon.worker.indexer import index_slice, map_corpus_slice
from ngramd.daemon.worker.serving import disown_lane, has_news, serve_lane
from ngramd.daemon.worker.state import WorkerState
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.native.atomics import store_release
from ngramd.shm.native.compiler import compile_entry
from ngramd.shm.native.memory import struct_at
from ngramd.shm.wire.doorbell import end_nap, note_cpu
from ngramd.shm.wire.layout import Control


def compile_loop() -> Callable[[int], None]:
    return compile_entry(_serve_forever, nogil=True)


def _serve_forever(address: int) -> None:
    state = struct_at(WorkerState, address)
    station = struct_at(Control, state.control).workers[state.number]
    end_nap(station.doorbell)  # Our predecessor may have died in its sleep.
    for seat in range(CLIENTS_MAX):
        disown_lane(state.lanes[seat])
    last_seat = 0
    while True:
        store_release(station.counters, "heartbeat", station.counters.heartbeat + 1)
        note_cpu(station.doorbell)
        for seat in range(CLIENTS_MAX):
            if has_news(state.lanes[seat]):
                serve_lane(state, seat)
                last_seat = seat
        has_requests = station.counters.requests > 0
        if station.has_requests != has_requests:
            store_release(station, "has_requests", has_requests)
        # One slice even when busy, or steps that never pause would be scanned for ever.
        if not (index_slice(state) or map_corpus_slice(state)):
            idle(state, station.doorbell, last_seat)
