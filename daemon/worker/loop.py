"""A worker's loop, which never returns to Python: steps first, then chores, then waiting.

Waking a worker takes far longer than a small step does. So it spins while a step is likely, on a
core that no peer needs, and sleeps otherwise.
"""

from collections.abc import Callable
from typing import Final

from ngramd.daemon.worker.cores import is_crowded, meets_worker, move_aside, roam
from ngramd.daemon.worker.deferred import do_chore
from ngramd.daemon.worker.requests import counters_of, map_corpus_slice
from ngramd.daemon.worker.rhythm import give_up_ns, note_answer, wake_ns
from ngramd.daemon.worker.serving import (
    any_news,
    close_quiet_lanes,
    disown_lane,
    has_news,
    rehearse,
    serve_lane,
    wipe_lanes,
    wipe_workspaces,
)
from ngramd.daemon.worker.state import WorkerState
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.native.atomics import load_acquire, spin_hint, store_release
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.libc import monotonic_ns
from ngramd.shm.native.memory import struct_at
from ngramd.shm.wire.doorbell import announce_nap, end_nap, note_cpu, sleep
from ngramd.shm.wire.lane import peer_cpu
from ngramd.shm.wire.layout import Control, Doorbell

SPIN_NS: Final = 100_000  # After any work.
NAP_NS_MAX: Final = 1_000_000_000  # An idle worker still shows a heartbeat.
_SHORT_NAPS_BEFORE_MOVE: Final = 2
_MOVE_INTERVAL_NS: Final = 1_000_000

# A client on our core gets it for as long again as its step took, and the least of these besides.
_QUIET_NS_MIN: Final = 100_000
_QUIET_NS_MAX: Final = 2_000_000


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
                asked_ns = monotonic_ns()
                if serve_lane(state, seat):
                    _note_answer(state, seat, asked_ns)
                last_seat = seat
        wipes = load_acquire(station, "wipes_asked")
        if wipes != station.counters.wipes_done:
            wipe_lanes(state)
            wipe_workspaces(state)
            store_release(station.counters, "wipes_done", wipes)
        has_requests = station.counters.requests > 0
        if station.has_requests != has_requests:
            store_release(station, "has_requests", has_requests)
        # One slice even when busy, or steps that never pause would be scanned for ever.
        has_worked = do_chore(state) or map_corpus_slice(state)
        if not has_worked:
            state.quiet_until_ns = 0
        if not has_worked or _should_keep_quiet(state, station.doorbell.cpu):
            _idle(state, station.doorbell, last_seat)


@kernel
def _note_answer(state: WorkerState, seat: int, asked_ns: int) -> None:
    lane, now_ns = state.lanes[seat], monotonic_ns()
    note_answer(lane.rhythm, asked_ns, now_ns)
    quiet_ns = min(_QUIET_NS_MIN + now_ns - lane.rhythm.step_began_ns, _QUIET_NS_MAX)
    if now_ns + quiet_ns > state.quiet_until_ns:
        state.quiet_until_ns, state.quiet_seat = now_ns + quiet_ns, seat


@kernel
def _should_keep_quiet(state: WorkerState, cpu: int) -> bool:
    """Whether chores would take the core from a client that has just had its drafts."""
    if state.quiet_until_ns and monotonic_ns() > state.quiet_until_ns:
        state.quiet_until_ns = 0
    return state.quiet_until_ns != 0 and peer_cpu(state.lanes[state.quiet_seat].port) == cpu


@kernel
def _idle(state: WorkerState, doorbell: Doorbell, last_seat: int) -> None:
    """Return when there may be work, or after NAP_NS_MAX."""
    now_ns = monotonic_ns()
    if now_ns >= state.next_sweep_ns:
        state.next_sweep_ns = now_ns + NAP_NS_MAX // 2
        close_quiet_lanes(state, now_ns)
        roam(state.cores)
    has_requests = counters_of(state).requests > 0
    is_polling = state.limits.busy_poll and has_requests
    wants_a_core = is_polling or state.short_naps >= _SHORT_NAPS_BEFORE_MOVE
    wants_a_core |= has_requests and meets_worker(state, doorbell.cpu)
    if not is_crowded(state, last_seat, doorbell.cpu):
        state.short_naps = 0
    elif wants_a_core and now_ns > state.next_move_ns:
        state.next_move_ns = now_ns + _MOVE_INTERVAL_NS
        move_aside(state, last_seat, doorbell)
    if _spin(state, doorbell, last_seat, now_ns + SPIN_NS):
        return
    if is_polling and not is_crowded(state, last_seat, doorbell.cpu):
        return
    seat = _next_expected_seat(state, now_ns)
    stop_ns = state.quiet_until_ns or now_ns + NAP_NS_MAX
    if seat < 0:
        woken = _nap(state, doorbell, stop_ns)
    else:
        rhythm = state.lanes[seat].rhythm
        woken = _nap(state, doorbell, min(wake_ns(rhythm), stop_ns))
        if not woken and monotonic_ns() >= wake_ns(rhythm):
            if not is_crowded(state, seat, note_cpu(doorbell)):
                rehearse(state, seat)
            _spin(state, doorbell, seat, give_up_ns(rhythm))
            rhythm.late_ns = 0
    is_short = woken and monotonic_ns() < now_ns + SPIN_NS
    state.short_naps = state.short_naps + 1 if is_short else 0


@kernel
def _spin(state: WorkerState, doorbell: Doorbell, seat: int, stop_ns: int) -> bool:
    """Return whether work came."""
    if is_crowded(state, seat, note_cpu(doorbell)):
        return False
    while not any_news(state):
        if monotonic_ns() > stop_ns:
            return False
        spin_hint()
    return True


@kernel
def _nap(state: WorkerState, doorbell: Doorbell, stop_ns: int) -> bool:
    """Return whether work came."""
    ticket = announce_nap(doorbell)
    timeout_ns = stop_ns - monotonic_ns()
    if timeout_ns > 0 and not any_news(state):
        sleep(doorbell, ticket, timeout_ns)
    end_nap(doorbell)
    return any_news(state)


@kernel
def _next_expected_seat(state: WorkerState, now_ns: int) -> int:
    """Or -1, if no client's step is expected."""
    found = -1
    for seat in range(CLIENTS_MAX):
        rhythm = state.lanes[seat].rhythm
        if give_up_ns(rhythm) > now_ns and (
            found < 0 or wake_ns(rhythm) < wake_ns(state.lanes[found].rhythm)
        ):
            found = seat
    return found
