"""Run a worker's loop, which never returns to Python: serve steps, do deferred work, then wait.

Waking a worker takes far longer than a small step does. So it spins while a step is likely, on a
core that no peer needs, and sleeps otherwise.
"""

from collections.abc import Callable
from typing import Final

from ngramd.daemon.worker import cores, serving
from ngramd.daemon.worker.deferred import do_deferred_work
from ngramd.daemon.worker.requests import counters_of, map_corpus_slice
from ngramd.daemon.worker.rhythm import give_up_ns, note_answer, wake_ns
from ngramd.daemon.worker.state import WorkerState
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.native.atomics import load_acquire, spin_hint, store_release
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.libc import monotonic_ns
from ngramd.shm.native.memory import struct_at
from ngramd.shm.wire.doorbell import announce_sleep, end_sleep, note_cpu, sleep
from ngramd.shm.wire.lane import peer_cpu
from ngramd.shm.wire.layout import Control, Doorbell

SPIN_NS: Final = 100_000  # A worker spins for this long after any work.
SLEEP_NS_MAX: Final = 1_000_000_000  # An idle worker still shows a heartbeat.
_SHORT_SLEEPS_BEFORE_MOVE: Final = 2
_MOVE_INTERVAL_NS: Final = 1_000_000

# After a reply, a client on our core gets the core for the minimum plus the time its step took.
_YIELD_NS_MIN: Final = 100_000
_YIELD_NS_MAX: Final = 2_000_000


def compile_loop() -> Callable[[int], None]:
    return compile_entry(_serve_forever, nogil=True)


def _serve_forever(address: int) -> None:
    state = struct_at(WorkerState, address)
    worker_slot = struct_at(Control, state.control).workers[state.number]
    end_sleep(worker_slot.doorbell)  # Our predecessor may have died in its sleep.
    for client in range(CLIENTS_MAX):
        serving.disown_lane(state.lanes[client])
    last_client = 0
    while True:
        store_release(worker_slot.counters, "heartbeat", worker_slot.counters.heartbeat + 1)
        note_cpu(worker_slot.doorbell)
        for client in range(CLIENTS_MAX):
            if serving.has_news(state.lanes[client]):
                asked_ns = monotonic_ns()
                if serving.serve_lane(state, client):
                    _note_answer(state, client, asked_ns)
                last_client = client
        wipes = load_acquire(worker_slot, "wipes_asked")
        if wipes != worker_slot.counters.wipes_done:
            serving.wipe_memory(state)
            store_release(worker_slot.counters, "wipes_done", wipes)
        has_requests = worker_slot.counters.requests > 0
        if worker_slot.has_requests != has_requests:
            store_release(worker_slot, "has_requests", has_requests)
        # Do one slice even when busy, or a client that never pauses would never be indexed.
        has_worked = do_deferred_work(state) or map_corpus_slice(state)
        if not has_worked:
            state.yield_until_ns = 0
        if not has_worked or _should_yield(state, worker_slot.doorbell.cpu):
            _idle(state, worker_slot.doorbell, last_client)


@kernel
def _note_answer(state: WorkerState, client: int, asked_ns: int) -> None:
    lane, now_ns = state.lanes[client], monotonic_ns()
    note_answer(lane.rhythm, asked_ns, now_ns)
    yield_ns = min(_YIELD_NS_MIN + now_ns - lane.rhythm.step_began_ns, _YIELD_NS_MAX)
    if now_ns + yield_ns > state.yield_until_ns:
        state.yield_until_ns, state.yield_client = now_ns + yield_ns, client


@kernel
def _should_yield(state: WorkerState, cpu: int) -> bool:
    """Return whether deferred work would take the core from a client that just got its drafts."""
    if state.yield_until_ns and monotonic_ns() > state.yield_until_ns:
        state.yield_until_ns = 0
    return state.yield_until_ns != 0 and peer_cpu(state.lanes[state.yield_client].port) == cpu


@kernel
def _idle(state: WorkerState, doorbell: Doorbell, last_client: int) -> None:
    """Wait until there may be work, for at most SLEEP_NS_MAX."""
    now_ns = monotonic_ns()
    if now_ns >= state.next_idle_check_ns:
        state.next_idle_check_ns = now_ns + SLEEP_NS_MAX // 2
        serving.close_idle_lanes(state, now_ns)
        cores.restore_affinity(state.cores)
    has_requests = counters_of(state).requests > 0
    is_polling = state.limits.busy_poll and has_requests
    wants_a_core = is_polling or state.short_sleeps >= _SHORT_SLEEPS_BEFORE_MOVE
    wants_a_core |= has_requests and cores.has_other_worker(state, doorbell.cpu)
    if not cores.is_shared(state, last_client, doorbell.cpu):
        state.short_sleeps = 0
    elif wants_a_core and now_ns > state.next_move_ns:
        state.next_move_ns = now_ns + _MOVE_INTERVAL_NS
        cores.move_to_free_core(state, last_client, doorbell)
    if _spin(state, doorbell, last_client, now_ns + SPIN_NS):
        return
    if is_polling and not cores.is_shared(state, last_client, doorbell.cpu):
        return
    client = _next_expected_client(state, now_ns)
    stop_ns = state.yield_until_ns or now_ns + SLEEP_NS_MAX
    if client < 0:
        woken = _sleep(state, doorbell, stop_ns)
    else:
        rhythm = state.lanes[client].rhythm
        woken = _sleep(state, doorbell, min(wake_ns(rhythm), stop_ns))
        if not woken and monotonic_ns() >= wake_ns(rhythm):
            if not cores.is_shared(state, client, note_cpu(doorbell)):
                serving.warm_cache(state, client)
            _spin(state, doorbell, client, give_up_ns(rhythm))
            rhythm.late_ns = 0
    is_short = woken and monotonic_ns() < now_ns + SPIN_NS
    state.short_sleeps = state.short_sleeps + 1 if is_short else 0


@kernel
def _spin(state: WorkerState, doorbell: Doorbell, client: int, stop_ns: int) -> bool:
    """Spin until `stop_ns`, unless a peer needs this core. Return whether work came."""
    if cores.is_shared(state, client, note_cpu(doorbell)):
        return False
    while not serving.any_news(state):
        if monotonic_ns() > stop_ns:
            return False
        spin_hint()
    return True


@kernel
def _sleep(state: WorkerState, doorbell: Doorbell, stop_ns: int) -> bool:
    """Sleep until `stop_ns` or until woken. Return whether work came."""
    wakeups_seen = announce_sleep(doorbell)
    timeout_ns = stop_ns - monotonic_ns()
    if timeout_ns > 0 and not serving.any_news(state):
        sleep(doorbell, wakeups_seen, timeout_ns)
    end_sleep(doorbell)
    return serving.any_news(state)


@kernel
def _next_expected_client(state: WorkerState, now_ns: int) -> int:
    """Return the client whose next step is expected first, or -1 if none is expected."""
    found = -1
    for client in range(CLIENTS_MAX):
        rhythm = state.lanes[client].rhythm
        if give_up_ns(rhythm) > now_ns and (
            found < 0 or wake_ns(rhythm) < wake_ns(state.lanes[found].rhythm)
        ):
            found = client
    return found
