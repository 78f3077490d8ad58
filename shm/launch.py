"""Start a daemon in the background, as a subprocess: nothing of it is imported here."""

import contextlib
import os
import secrets
import select
import subprocess
import sys
import weakref
from typing import IO, Final

from ngramd.shm.arguments import as_int_in_range
from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import WORKERS_MAX
from ngramd.shm.segment import START_TIMEOUT_S, check_name, remove_if_dead

READY: Final = "ready"
PRIVATE_WORKERS: Final = 2
_EXIT_TIMEOUT_S: Final = 5.0


class PrivateDaemon:
    """A daemon for this process alone. It ends when this process does, however that dies."""

    def __init__(self, workers: int = PRIVATE_WORKERS) -> None:
        self.name = f"private-{os.getpid()}-{secrets.token_hex(4)}"
        process = launch(self.name, workers, owner_pid=os.getpid())
        self.pid = process.pid
        self._close = weakref.finalize(self, _end_if_owner, process, self.name, os.getpid())

    def close(self) -> None:
        self._close()

    def __enter__(self) -> "PrivateDaemon":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


def launch(
    name: str, workers: int, owner_pid: int = 0, log: IO[str] | int | None = None
) -> "subprocess.Popen[bytes]":
    """Return the supervisor once it is ready. It logs to `log`, or to our standard error."""
    check_name(name)
    workers = as_int_in_range(workers, "workers", 1, WORKERS_MAX)
    process = subprocess.Popen(
        [sys.executable, "-m", "ngramd.daemon", name, str(workers), str(owner_pid)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=log,
        cwd="/",
        env=os.environ
        | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",  # The supervisor forks, so it should have no threads.
        },
        # If our whole process group is killed, the daemon lives to remove its segment.
        start_new_session=True,
    )
    try:
        _await_ready(process, name)
    except BaseException:
        _end(process, name)
        raise
    return process


def _await_ready(process: "subprocess.Popen[bytes]", name: str) -> None:
    assert process.stdout is not None
    with process.stdout as reports:
        poller = select.poll()  # An engine may have more descriptors than select() takes.
        poller.register(reports, select.POLLIN)
        if not poller.poll(START_TIMEOUT_S * 1000):
            raise DaemonError(f"daemon {name!r} is not ready after {START_TIMEOUT_S:g} s")
        report = reports.readline().decode(errors="replace").strip()
    if report != READY:
        raise DaemonError(report or f"daemon {name!r} ended with code {process.wait()} at start")


def _end_if_owner(process: "subprocess.Popen[bytes]", name: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child that exits must not end its parent's daemon.
        _end(process, name)


def _end(process: "subprocess.Popen[bytes]", name: str) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_TIMEOUT_S)
    process.kill()
    process.wait()
    with contextlib.suppress(DaemonError):  # Another user's segment is not ours to remove.
        remove_if_dead(name)
