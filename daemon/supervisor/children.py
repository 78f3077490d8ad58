"""A process that the supervisor forks, watches and replaces."""

import abc
import ctypes
import os
import signal
import time
from collections.abc import Callable
from typing import Final

from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.native.linux import PR_SET_PDEATHSIG

FAILED_BOOTS_MAX: Final = 5  # In a row.
_START_INTERVAL_S: Final = 0.1


class Child(abc.ABC):
    def __init__(self, title: str) -> None:
        self.title = title
        self.pid = 0  # While no process runs.
        self._next_start_s = 0.0
        self._failed_boots = 0

    @abc.abstractmethod
    def serve(self) -> None:
        """Runs in the child, for ever."""

    @abc.abstractmethod
    def has_booted(self) -> bool:
        """Whether the latest process got as far as serving."""

    def keep_running(self) -> None:
        """Reap and start as needed. Raises if the child cannot boot."""
        if self.pid:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.note_end(os.waitstatus_to_exitcode(status))
        if self.pid == 0 and time.monotonic() >= self._next_start_s:
            self._next_start_s = time.monotonic() + _START_INTERVAL_S
            try:
                self.start()
            except OSError as error:
                self._note_failed_boot(f"fork fails: {error.strerror}")

    def start(self) -> None:
        self.pid = fork_child(self.title, self.serve)

    def note_end(self, exit_code: int) -> None:
        self.pid = 0
        ending = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
        if self.has_booted():
            self._failed_boots = 0
        else:
            self._note_failed_boot(f"it ends with {ending}")
        logger.warning("%s ended with %s; starting another", self.title, ending)

    def kill(self) -> None:
        """A child holds nothing that needs saving, and SIGKILL ends a frozen one too."""
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        if self.pid:
            os.waitpid(self.pid, 0)
            self.pid = 0

    def _note_failed_boot(self, cause: str) -> None:
        self._failed_boots += 1
        if self._failed_boots == FAILED_BOOTS_MAX:
            raise DaemonError(f"{self.title} cannot boot: {cause}")


def fork_child(title: str, run: Callable[[], object]) -> int:
    """Return the pid of a process that dies with this one. It exits with 0 if `run` returns."""
    supervisor_pid = os.getpid()
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        # Python's handlers never run inside a compiled loop. What a terminal sends to the whole
        # process group is the supervisor's to act on.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == supervisor_pid:  # Or it died before the line above.
            run()
            os._exit(0)
    except Exception:
        logger.exception("%s failed", title)
    finally:
        os._exit(1)
