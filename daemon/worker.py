"""One worker process, as the supervisor sees it."""

import ctypes
import logging
import os
import signal
from collections.abc import Callable
from typing import Final, NoReturn

from ngramd.daemon.state import new_worker_state
from ngramd.shm.segment import Segment

_PR_SET_PDEATHSIG: Final = 1

logger = logging.getLogger("ngramd")


class Worker:
    def __init__(self, segment: Segment, number: int, loop: Callable[[int], None]) -> None:
        self.number = number
        self.pid = 0  # While no process runs.
        self.block = segment.control.workers[number]
        self._segment = segment
        self._loop = loop
        self._heartbeat_at_start = 0
        self._last_heartbeat = 0
        self._silent_s = 0.0

    def start(self) -> None:
        counters = self.block.counters
        counters.requests = counters.memory_bytes = counters.unindexed_requests = 0
        self._heartbeat_at_start = self._last_heartbeat = counters.heartbeat
        self._silent_s = 0.0
        supervisor_pid = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            self._become_worker(supervisor_pid)
        self.block.pid = self.pid

    @property
    def has_booted(self) -> bool:
        return self.block.counters.heartbeat != self._heartbeat_at_start

    def measure_silence(self, elapsed_s: float) -> float:
        """For how long the worker has shown no heartbeat, given the time since the last call."""
        heartbeat = self.block.counters.heartbeat
        self._silent_s = self._silent_s + elapsed_s if heartbeat == self._last_heartbeat else 0.0
        self._last_heartbeat = heartbeat
        return self._silent_s

    def kill(self) -> None:
        """A worker holds nothing that needs saving, and SIGKILL ends a frozen one too."""
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)

    def reap(self, wait: bool = False) -> int | None:
        """Return the exit code if the process has ended: minus the signal, if one ended it."""
        if self.pid == 0:
            return None
        pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
        if pid == 0:
            return None
        self.pid = self.block.pid = 0
        return os.waitstatus_to_exitcode(status)

    def _become_worker(self, supervisor_pid: int) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            # Python's handlers never run inside the loop. What a terminal sends to the whole
            # process group is the supervisor's to act on.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == supervisor_pid:  # Or it died before the line above.
                self._segment.prefault()
                state = new_worker_state(self._segment, self.number)
                self._loop(ctypes.addressof(state))
        except BaseException:
            logger.exception("worker %d failed", self.number)
        finally:
            os._exit(1)
