"""A worker's loop: steps first, then indexing, then a short spin, then sleep."""

from collections.abc import Callable
from typing import Final

from numba.core.types import int64

from ngramd.daemon.requests import index_slice
from ngramd.daemon.serving import disown_lane, has_news, serve_lane
from ngramd.daemon.state import WorkerState
from ngramd.shm.doorbell import announce_nap, end_nap, note_cpu, sleep
from ngramd.shm.lane import peer_cpu
from ngramd.shm.layout import Doorbell, WorkerBlock
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.native.atomics import spin_hint, store_release
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.libc import monotonic_ns
from ngramd.shm.native.memory import struct_at

SPIN_NS: Final = 100_000
NAP_NS_MAX: Final = 1_000_000_000  # An idle worker still shows a heartbeat.


def compile_loop() -> Callable[[int], None]:
    return compile_entry(_serve_forever, int64, nogil=True)


def _serve_forever(address: int) -> None:
    state = struct_at(WorkerState, address)
    block = struct_at(WorkerBlock, state.block)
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
        # One slice even when busy, or steps that never pause would be scanned for ever.
        if not index_slice(state) and not _spin(state, block.doorbell, last_seat):
            _nap(state, block.doorbell)


@kernel
def _spin(state: WorkerState, doorbell: Doorbell, last_seat: int) -> bool:
    """Return whether work came."""
    if peer_cpu(state.lanes[last_seat].end) == doorbell.cpu:
        return False
    stop_ns = monotonic_ns() + SPIN_NS
    while not _any_news(state):
        if monotonic_ns() > stop_ns:
            return False
        spin_hint()
    return True


@kernel
def _nap(state: WorkerState, doorbell: Doorbell) -> None:
    ticket = announce_nap(doorbell)
    if not _any_news(state):
        sleep(doorbell, ticket, NAP_NS_MAX)
    end_nap(doorbell)


@kernel
def _any_news(state: WorkerState) -> bool:
    for seat in range(CLIENTS_MAX):
        if has_news(state.lanes[seat]):
            return True
    return False
