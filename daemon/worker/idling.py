"""What a worker does between steps: spin while one is likely, and sleep otherwise."""

from typing import Final

from ngramd.daemon.worker.cores import is_crowded, move_aside
from ngramd.daemon.worker.requests import counters_of
from ngramd.daemon.worker.serving import close_quiet_lanes, has_news
from ngramd.daemon.worker.state import WorkerState
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.native.atomics import spin_hint
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import monotonic_ns
from ngramd.shm.wire.doorbell import announce_nap, end_nap, note_cpu, sleep
from ngramd.shm.wire.layout import Doorbell

SPIN_NS: Final = 100_000  # After any work.
NAP_NS_MAX: Final = 1_000_000_000  # An idle worker still shows a heartbeat.
_SHORT_NAPS_BEFORE_MOVE: Final = 2
_MOVE_INTERVAL_NS: Final = 1_000_000


@kernel
def idle(state: WorkerState, doorbell: Doorbell, last_seat: int) -> None:
    """Return when there may be work, or after NAP_NS_MAX."""
    now_ns = monotonic_ns()
    if now_ns >= state.next_sweep_ns:
        state.next_sweep_ns = now_ns + NAP_NS_MAX // 2
        close_quiet_lanes(state, now_ns)
    is_polling = state.limits.busy_poll and counters_of(state).requests > 0
    wants_a_core = is_polling or state.short_naps >= _SHORT_NAPS_BEFORE_MOVE
    if not is_crowded(state, last_seat, doorbell.cpu):
        state.short_naps = 0
    elif wants_a_core and now_ns > state.next_move_ns:
        state.next_move_ns = now_ns + _MOVE_INTERVAL_NS
        move_aside(state, last_seat)
    if _spin(state, doorbell, last_seat, now_ns + SPIN_NS):
        return
    if is_polling and not is_crowded(state, last_seat, doorbell.cpu):
        return
    seat = _next_expected_seat(state, now_ns)
    if seat < 0:
        woken = _nap(state, doorbell, now_ns + NAP_NS_MAX)
    else:
        rhythm = state.lanes[seat].rhythm
        woken = _nap(state, doorbell, min(rhythm.wake_ns, now_ns + NAP_NS_MAX))
        if not woken and monotonic_ns() >= rhythm.wake_ns:
            _spin(state, doorbell, seat, rhythm.give_up_ns)
            rhythm.give_up_ns = 0
    is_short = woken and monotonic_ns() < now_ns + SPIN_NS
    state.short_naps = state.short_naps + 1 if is_short else 0


@kernel
def _spin(state: WorkerState, doorbell: Doorbell, seat: int, stop_ns: int) -> bool:
    """Return whether work came."""
    if is_crowded(state, seat, note_cpu(doorbell)):
        return False
    while not _any_news(state):
        if monotonic_ns() > stop_ns:
            return False
        spin_hint()
    return True


@kernel
def _nap(state: WorkerState, doorbell: Doorbell, stop_ns: int) -> bool:
    """Return whether work came."""
    ticket = announce_nap(doorbell)
    timeout_ns = stop_ns - monotonic_ns()
    if timeout_ns > 0 and not _any_news(state):
        sleep(doorbell, ticket, timeout_ns)
    end_nap(doorbell)
    return _any_news(state)


@kernel
def _next_expected_seat(state: WorkerState, now_ns: int) -> int:
    """Or -1, if no client's step is expected."""
    found = -1
    for seat in range(CLIENTS_MAX):
        rhythm = state.lanes[seat].rhythm
        if rhythm.give_up_ns > now_ns and (
            found < 0 or rhythm.wake_ns < state.lanes[found].rhythm.wake_ns
        ):
            found = seat
    return found


@kernel
def _any_news(state: WorkerState) -> bool:
    for seat in range(CLIENTS_MAX):  # noqa: SIM110 - numba has no generator expressions.
        if has_news(state.lanes[seat]):
            return True
    return False
