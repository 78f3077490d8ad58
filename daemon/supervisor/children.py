"""The processes that the supervisor forks, watches and replaces."""

import abc
import ctypes
import math
import os
import signal
import time
from collections.abc import Callable
from typing import Final

from ngramd.daemon.worker.state import WorkerState, assign
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger, rate_limited_logger
from ngramd.shm.native.linux import PR_SET_PDEATHSIG
from ngramd.shm.segment.file import remove_when_dead
from ngramd.shm.segment.mapping import Segment

FAILED_BOOTS_MAX: Final = 5  # The daemon exits after this many in a row.
# The compiled loop cannot log, so it counts, and the supervisor logs for it.
_WARNINGS: Final = {
    "memory_refusals": "%s is out of memory (see --memory-limit): %d history or index refused",
    "malformed_records": "%s read %d malformed record(s), and closed the lane of each",
}


class Child(abc.ABC):
    """The supervisor's handle on a process that it keeps running."""

    start_interval_s = 0.1
    silence_s_max = math.inf  # The process is killed if its heartbeat stands still for longer.

    def __init__(self, title: str) -> None:
        self.title = title
        self.pid = 0  # This is 0 while no process runs.
        # A child that keeps ending must neither flood the log nor hide another's end.
        self._logger = rate_limited_logger(f"ngramd.children.{title}")
        self._started_s = 0.0  # When a start was last tried.
        self._failed_boots = 0
        self._is_recovering = False
        self._last_heartbeat, self._silent_s = 0, 0.0

    @abc.abstractmethod
    def serve(self) -> None:
        """Do the child's work. This runs in the forked process."""

    def has_booted(self) -> bool:
        """Return whether the latest process got as far as serving."""
        return True

    def heartbeat(self) -> int:
        """Return a number that the process keeps changing while it is healthy."""
        return 0

    def keep_running(self, should_stop: Callable[[], bool]) -> None:
        """Reap the process and start another as needed. Raise `DaemonError` if none can boot."""
        if self.pid:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid and should_stop():  # A signal to our whole group may have just ended it.
                self.pid = 0
                return
            if pid:
                self.note_end(os.waitstatus_to_exitcode(status))
        if self.pid == 0 and time.monotonic() >= self._started_s + self.start_interval_s:
            self._started_s = time.monotonic()
            try:
                self.start()
            except OSError as error:
                self._note_failed_boot(f"fork fails: {error.strerror}")

    def start(self) -> None:
        self._silent_s = 0.0
        self.pid = fork_child(self.title, self.serve)

    def note_end(self, exit_code: int) -> None:
        self.pid = 0
        ending = describe_end(exit_code)
        if self.has_booted():
            self._failed_boots = 0
        else:
            self._note_failed_boot(f"it ends with {ending}")
        self._logger.warning("%s ended with %s; starting another", self.title, ending)
        self._is_recovering = True

    def monitor(self, elapsed_s: float) -> None:
        """Kill the process if it has stalled, and log when a replacement has booted."""
        heartbeat = self.heartbeat()
        self._silent_s = self._silent_s + elapsed_s if heartbeat == self._last_heartbeat else 0.0
        self._last_heartbeat = heartbeat
        if self._silent_s > self.silence_s_max:
            self._logger.warning(
                "%s has shown no heartbeat for %g s", self.title, self.silence_s_max
            )
            self._silent_s = 0.0
            self.kill()
        if self._is_recovering and self.pid and self.has_booted():
            self._is_recovering = False
            self._logger.info("%s is back: pid %d", self.title, self.pid)

    def kill(self) -> None:
        """Send SIGKILL, which ends a frozen process too. A child holds nothing to save."""
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)  # noqa: TID251 - our child, not yet reaped.

    def wait(self) -> None:
        if self.pid:
            os.waitpid(self.pid, 0)
            self.pid = 0

    def _note_failed_boot(self, cause: str) -> None:
        self._failed_boots += 1
        if self._failed_boots == FAILED_BOOTS_MAX:
            raise DaemonError(f"{self.title} cannot boot: {cause}")


def describe_end(exit_code: int) -> str:
    return f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"


def fork_child(title: str, run: Callable[[], object]) -> int:
    """Fork a process that dies with this one, and return its pid. It exits 0 if `run` returns."""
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


class Worker(Child):
    """The supervisor's handle on one worker process."""

    silence_s_max = 5.0

    def __init__(
        self, segment: Segment, number: int, loop: Callable[[int], None], state: WorkerState
    ) -> None:
        """`state` must be unused, as each new process starts from its own copy of it."""
        super().__init__(f"worker {number}")
        self._segment, self._number, self._loop, self._state = segment, number, loop, state
        self._worker_slot = segment.control.workers[number]
        self._heartbeat_at_start = 0
        self._logged_counts = dict.fromkeys(_WARNINGS, 0)

    def serve(self) -> None:
        self._segment.prefault()
        assign(self._state, self._segment, self._number)
        self._loop(ctypes.addressof(self._state))

    def has_booted(self) -> bool:
        return self.heartbeat() != self._heartbeat_at_start

    def heartbeat(self) -> int:
        return self._worker_slot.counters.heartbeat

    def start(self) -> None:
        self._heartbeat_at_start = self.heartbeat()
        super().start()
        self._worker_slot.pid = self.pid

    def note_end(self, exit_code: int) -> None:
        """Reset the worker's counters. Until it has been reaped, only the worker may write them."""
        counters = self._worker_slot.counters
        counters.requests = counters.memory_bytes = counters.unindexed_requests = 0
        self._worker_slot.pid = 0
        self._worker_slot.restarts += 1
        super().note_end(exit_code)

    def monitor(self, elapsed_s: float) -> None:
        super().monitor(elapsed_s)
        for counter, message in _WARNINGS.items():
            count = getattr(self._worker_slot.counters, counter)
            if count > self._logged_counts[counter]:
                logger.warning(message, self.title, count - self._logged_counts[counter])
            self._logged_counts[counter] = count


def start_janitor(name: str) -> None:
    """Start a process that removes a private daemon's segment even if the daemon is killed.

    A named daemon's segment is removed by the next of that name, but a private name is never
    reused. vLLM kills its whole process tree at shutdown, so the janitor stands outside that tree.
    """
    if middle := os.fork():
        os.waitpid(middle, 0)
        return
    try:
        if os.fork() == 0:  # The second fork leaves the janitor an orphan.
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.closerange(0, 3)  # Or whoever reads the daemon's output would wait for us.
            remove_when_dead(name)
    finally:
        os._exit(0)
