"""Keep a worker from spinning on a core that a client or another worker needs."""

from ngramd.daemon.worker.state import CPU_SET_WORDS, WorkerState
from ngramd.shm.native.atomics import load_acquire
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import sched_getaffinity, sched_setaffinity
from ngramd.shm.native.memory import address_of, struct_at
from ngramd.shm.wire.lane import peer_cpu
from ngramd.shm.wire.layout import NO_CPU, Control


@kernel
def is_crowded(state: WorkerState, seat: int, cpu: int) -> bool:
    """Whether this client, or another worker that has requests, last ran on `cpu`."""
    crowded = peer_cpu(state.lanes[seat].port) == cpu
    for worker in range(state.workers):
        crowded |= _other_workers_cpu(state, worker) == cpu
    return crowded


@kernel
def move_aside(state: WorkerState, seat: int) -> None:
    """Move to a core that none of them uses, if we may run on one.

    Two processes that wake each other in turn never look like too much for one core, so the
    scheduler can leave them there, at a context switch each way, while another core idles.
    """
    size_bytes = CPU_SET_WORDS * 8
    if sched_getaffinity(0, size_bytes, address_of(state.allowed_cpus)) != 0:
        return
    for word in range(CPU_SET_WORDS):
        state.free_cpus[word] = state.allowed_cpus[word]
    _mark_taken(state, peer_cpu(state.lanes[seat].port))
    for worker in range(state.workers):
        _mark_taken(state, _other_workers_cpu(state, worker))
    if sched_setaffinity(0, size_bytes, address_of(state.free_cpus)) == 0:  # An empty set fails.
        sched_setaffinity(0, size_bytes, address_of(state.allowed_cpus))


@kernel
def _other_workers_cpu(state: WorkerState, worker: int) -> int:
    station = struct_at(Control, state.control).workers[worker]
    if worker == state.number or not load_acquire(station, "has_requests"):
        return NO_CPU
    return int(load_acquire(station.doorbell, "cpu"))


@kernel
def _mark_taken(state: WorkerState, cpu: int) -> None:
    if 0 <= cpu < CPU_SET_WORDS * 64:
        state.free_cpus[cpu >> 6] &= ~(1 << (cpu & 63))
