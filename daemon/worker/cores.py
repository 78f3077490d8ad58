"""Keep a worker off the cores of its client and of other busy workers, if there are enough.

Processes that wake each other in turn never look like too much for one core. So the scheduler can
leave two workers on one, where they double a step's time, while another core idles. Moving cuts the
paced step of benchmarks/latency/suffix_step.py from 1.12 to 0.79 ms for 256 requests on two cores.
"""

from typing import Final

from ngramd.daemon.worker.state import CPU_SET_WORDS, Cores, WorkerState
from ngramd.shm.native.atomics import load_acquire, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import sched_getaffinity, sched_setaffinity
from ngramd.shm.native.memory import address_of, copy_bytes, struct_at
from ngramd.shm.wire.doorbell import note_cpu
from ngramd.shm.wire.lane import peer_cpu
from ngramd.shm.wire.layout import NO_CPU, Control, Doorbell

_SET_BYTES: Final = CPU_SET_WORDS * 8


@kernel
def is_shared(state: WorkerState, client: int, cpu: int) -> bool:
    """Return whether this client, or another worker that has requests, last ran on `cpu`."""
    return peer_cpu(state.lanes[client].port) == cpu or has_other_worker(state, cpu)


@kernel
def has_other_worker(state: WorkerState, cpu: int) -> bool:
    found = False
    for worker in range(state.workers):
        found |= _other_workers_cpu(state, worker) == cpu
    return found


@kernel
def move_to_free_core(state: WorkerState, client: int, doorbell: Doorbell) -> None:
    """Leave the client's core now, and stay off other workers' cores until `restore_affinity`."""
    cores = state.cores
    restore_affinity(cores)
    if sched_getaffinity(0, _SET_BYTES, address_of(cores.allowed)) != 0:
        return
    copy_bytes(address_of(cores.kept), address_of(cores.allowed), _SET_BYTES)
    for worker in range(state.workers):
        _take_out(cores.kept, _other_workers_cpu(state, worker))
    copy_bytes(address_of(cores.scratch), address_of(cores.kept), _SET_BYTES)
    _take_out(cores.scratch, peer_cpu(state.lanes[client].port))
    store_release(doorbell, "cpu", NO_CPU)  # Otherwise the worker we leave would move too.
    sched_setaffinity(0, _SET_BYTES, address_of(cores.scratch))  # An empty set fails.
    cores.is_narrowed = sched_setaffinity(0, _SET_BYTES, address_of(cores.kept)) == 0
    note_cpu(doorbell)


@kernel
def restore_affinity(cores: Cores) -> None:
    """Use all allowed cores again, unless someone else has set our affinity meanwhile."""
    if cores.is_narrowed and sched_getaffinity(0, _SET_BYTES, address_of(cores.scratch)) == 0:
        is_ours = True
        for word in range(CPU_SET_WORDS):
            is_ours &= cores.scratch[word] == cores.kept[word]
        if is_ours:
            sched_setaffinity(0, _SET_BYTES, address_of(cores.allowed))
    cores.is_narrowed = False


@kernel
def _other_workers_cpu(state: WorkerState, worker: int) -> int:
    worker_slot = struct_at(Control, state.control).workers[worker]
    if worker == state.number or not load_acquire(worker_slot, "has_requests"):
        return NO_CPU
    return int(load_acquire(worker_slot.doorbell, "cpu"))


@kernel
def _take_out(cpus: list[int], cpu: int) -> None:
    if 0 <= cpu < CPU_SET_WORDS * 64:
        cpus[cpu >> 6] &= ~(1 << (cpu & 63))
