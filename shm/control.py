"""Inspect and stop a daemon through its segment alone, so that hung workers don't matter."""

import contextlib
import time
from dataclasses import dataclass
from typing import Final

from ngramd.shm.errors import DaemonError, NotRunningError
from ngramd.shm.segment import POLL_S, Segment, remove_if_dead

STOP_TIMEOUT_S: Final = 60.0  # A daemon that is still compiling finishes that first.
_HEADER_TIMEOUT_S: Final = 2.0


@dataclass(frozen=True)
class WorkerStatus:
    pid: int
    restarts: int
    requests: int
    unindexed_requests: int
    memory_bytes: int
    drafts: int


@dataclass(frozen=True)
class ClientStatus:
    pid: int
    steps: int
    timeouts: int


@dataclass(frozen=True)
class DaemonStatus:
    name: str
    pid: int
    ready: bool
    uptime_s: int
    segment_bytes: int
    workers: list[WorkerStatus]
    clients: list[ClientStatus]


def is_running(name: str) -> bool:
    try:
        _attach(name).close()
    except NotRunningError:
        return False
    return True


def read_status(name: str) -> DaemonStatus:
    with contextlib.closing(_attach(name)) as segment:
        control = segment.control
        return DaemonStatus(
            name=name,
            pid=control.header.pid,
            ready=bool(control.header.ready),
            uptime_s=int(time.time()) - control.header.started_unix_s,
            segment_bytes=segment.geometry.segment_bytes,
            workers=[
                WorkerStatus(
                    pid=block.pid,
                    restarts=block.restarts,
                    requests=block.counters.requests,
                    unindexed_requests=block.counters.unindexed_requests,
                    memory_bytes=block.counters.memory_bytes,
                    drafts=block.counters.drafts,
                )
                for block in control.workers[: segment.workers]
            ],
            clients=[
                ClientStatus(block.pid, block.steps, block.timeouts)
                for block in control.clients
                if block.pid
            ],
        )


def stop_daemon(name: str) -> None:
    """Return once the daemon has ended. What a killed one left is removed, too."""
    try:
        with contextlib.closing(_attach(name)) as segment:
            segment.control.header.stop_requested = 1
            deadline = time.monotonic() + STOP_TIMEOUT_S
            while segment.is_supervised():
                if time.monotonic() > deadline:
                    raise DaemonError(
                        f"daemon {name!r} (pid {segment.control.header.pid}) has not stopped in "
                        f"{STOP_TIMEOUT_S:g} s. If it is frozen, kill it."
                    )
                time.sleep(POLL_S)
    finally:
        remove_if_dead(name)


def _attach(name: str) -> Segment:
    return Segment.attach(name, _HEADER_TIMEOUT_S, ready=False)
