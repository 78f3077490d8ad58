"""Inspect and stop a daemon through its segment alone, so that hung workers don't matter."""

import contextlib
import time
from typing import Final

from ngramd.shm.admin.status import DaemonStatus, take_status
from ngramd.shm.errors import DaemonError, MismatchError
from ngramd.shm.segment.file import map_file, open_file, remove_if_dead
from ngramd.shm.segment.locks import ByteLocks
from ngramd.shm.segment.mailbox import read_stop_error
from ngramd.shm.segment.mapping import POLL_S, Segment, Watchdog
from ngramd.shm.wire.layout import SUPERVISOR_LOCK_BYTE, Header

PING_TIMEOUT_S: Final = 1.0
_STOP_SILENCE_S_MAX: Final = 60.0
_SUPERVISOR_SILENCE_S_MAX: Final = 2.0
_HEADER_TIMEOUT_S: Final = 2.0


def find_attach_error(name: str) -> DaemonError | None:
    """Return the error that keeps this process from being a client of daemon `name`, or None."""
    try:
        with contextlib.closing(_attach(name)) as segment:
            segment.check_trust()
    except DaemonError as error:
        return error
    return None


def is_usable(name: str) -> bool:
    return find_attach_error(name) is None


def read_status(name: str) -> DaemonStatus:
    with contextlib.closing(_attach(name)) as segment:
        return take_status(segment)


def find_problems(name: str) -> list[str]:
    with contextlib.closing(_attach(name)) as segment:
        return problems_of(segment)


def problems_of(segment: Segment) -> list[str]:
    """Return the reasons why the daemon is unhealthy. This takes up to PING_TIMEOUT_S."""
    header = segment.control.header
    if not header.ready:
        return ["it is still starting"]
    problems = [f"worker {number} does not answer" for number in _silent_workers(segment)]
    if time.time() - header.last_tick_unix_ms / 1000 > _SUPERVISOR_SILENCE_S_MAX:
        problems.append("the supervisor has stalled")
    if segment.control.corpus.is_deletion_stuck:
        problems.append("it cannot delete what is forgotten or has expired: its log says why")
    return problems


def stop_daemon(name: str) -> None:
    """Stop the daemon, and wait until it has ended. Also remove a killed daemon's segment."""
    try:
        with contextlib.closing(_attach(name)) as segment:
            _stop(name, segment.locks, segment.control.header)
            if fault := read_stop_error(segment):
                raise DaemonError(f"daemon {name!r} has stopped, but {fault}")
    except MismatchError:  # After an upgrade. The fields for a stop are the same in every version.
        with contextlib.closing(ByteLocks(open_file(name))) as locks:
            _stop(name, locks, Header.from_buffer(map_file(name, locks)))
    finally:
        remove_if_dead(name)


def _stop(name: str, locks: ByteLocks, header: Header) -> None:
    header.stop_requested = 1
    watchdog = Watchdog(name, "stopping", _STOP_SILENCE_S_MAX)
    while locks.is_held_elsewhere(SUPERVISOR_LOCK_BYTE):
        watchdog.check(header.progress)
        time.sleep(POLL_S)


def _silent_workers(segment: Segment) -> list[int]:
    """Keep waking the workers, and return those whose heartbeat does not move in time."""
    counters = [slot.counters for slot in segment.control.workers[: segment.workers]]
    heartbeats = [one.heartbeat for one in counters]
    silent = list(range(segment.workers))
    deadline = time.monotonic() + PING_TIMEOUT_S
    while silent and time.monotonic() < deadline:
        for number in silent:
            segment.wake_worker(number)
        time.sleep(POLL_S)
        silent = [number for number in silent if counters[number].heartbeat == heartbeats[number]]
    return silent


def _attach(name: str) -> Segment:
    return Segment.attach(name, ready=False, timeout_s=_HEADER_TIMEOUT_S)
