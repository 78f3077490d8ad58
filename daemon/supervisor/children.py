"""The processes that the supervisor forks, watches and replaces."""

import abc
import ctypes
import os
import signal
import time
from collections.abc import Callable
from typing import Final

from ngramd.daemon.worker.state import WorkerState, assign
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger, rate_limited_logger
from ngramd.shm.native.linux import PR_SET_PDEATHSIG
from ngramd.shm.segment.mapping import Segment

FAILED_BOOTS_MAX: Final = 5  # In a row.
HEARTBEAT_GAP_S_MAX: Final = 5.0
# The compiled loop cannot log, so it counts, and the supervisor logs for it.
_COMPLAINTS: Final = {
    "memory_refusals": "%s is out of memory (see --memory-limit): %d history or index refused",
    "malformed_records": "%s read %d malformed record(s), and closed the lane of each",
}


class Silence:
    """How long a heartbeat has stood still."""

    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self._heartbeat = 0
        self._silent_s = 0.0

    def begin(self) -> None:
        self._silent_s = 0.0

    def is_too_long(self, heartbeat: int, elapsed_s: float) -> bool:
        self._silent_s = self._silent_s + elapsed_s if heartbeat == self._heartbeat else 0.0
        self._heartbeat = heartbeat
        return self._silent_s > self.limit_s


class Child(abc.ABC):
    start_interval_s = 0.1

    def __init__(self, title: str) -> None:
        self.title = title
        self.pid = 0  # While no process runs.
        # A child that keeps ending must neither flood the log nor hide another's end.
        self._logger = rate_limited_logger(f"ngramd.children.{title}")
        self._next_start_s = 0.0
        self._failed_boots = 0
        self._is_recovering = False

    @abc.abstractmethod
    def serve(self) -> None:
        """Runs in the child, for ever."""

    @abc.abstractmethod
    def has_booted(self) -> bool:
        """Whether the latest process got as far as serving."""

    def keep_running(self, should_stop: Callable[[], bool]) -> None:
        """Reap and start as needed. Raises if the child cannot boot."""
        if self.pid:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid and should_stop():  # A signal to our whole group may have just ended it.
                self.pid = 0
                return
            if pid:
                self.note_end(os.waitstatus_to_exitcode(status))
        if self.pid == 0 and time.monotonic() >= self._next_start_s:
            self._next_start_s = time.monotonic() + self.start_interval_s
            try:
                self.start()
            except OSError as error:
                self._note_failed_boot(f"fork fails: {error.strerror}")

    def start(self) -> None:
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

    def log_recovery(self) -> None:
        if self._is_recovering and self.pid and self.has_booted():
            self._is_recovering = False
            self._logger.info("%s is back: pid %d", self.title, self.pid)

    def kill(self) -> None:
        """A child holds nothing that needs saving, and SIGKILL ends a frozen one too."""
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)  # noqa: TID251 - our child, not yet reaped.

    def kill_if_silent(self, silence: Silence, heartbeat: int, elapsed_s: float) -> None:
        if silence.is_too_long(heartbeat, elapsed_s):
            self._logger.warning("%s has shown no heartbeat for %g s", self.title, silence.limit_s)
            silence.begin()
            self.kill()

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


class Worker(Child):
    """One worker process, as the supervisor sees it."""

    def __init__(
        self, segment: Segment, number: int, loop: Callable[[int], None], state: WorkerState
    ) -> None:
        """`state` has never served: each process starts from its own copy of it."""
        super().__init__(f"worker {number}")
        self._segment = segment
        self._number = number
        self._loop = loop
        self._state = state
        self._worker_slot = segment.control.workers[number]
        self._heartbeat_at_start = 0
        self._silence = Silence(HEARTBEAT_GAP_S_MAX)
        self._complaints_logged = dict.fromkeys(_COMPLAINTS, 0)

    def serve(self) -> None:
        self._segment.prefault()
        assign(self._state, self._segment, self._number)
        self._loop(ctypes.addressof(self._state))

    def has_booted(self) -> bool:
        return self._worker_slot.counters.heartbeat != self._heartbeat_at_start

    def start(self) -> None:
        self._heartbeat_at_start = self._worker_slot.counters.heartbeat
        self._silence.begin()
        super().start()
        self._worker_slot.pid = self.pid

    def note_end(self, exit_code: int) -> None:
        """Not before the reap: until then the counters are the worker's to write."""
        counters = self._worker_slot.counters
        counters.requests = counters.memory_bytes = counters.unindexed_requests = 0
        self._worker_slot.pid = 0
        self._worker_slot.restarts += 1
        super().note_end(exit_code)

    def kill_if_stalled(self, elapsed_s: float) -> None:
        self.kill_if_silent(self._silence, self._worker_slot.counters.heartbeat, elapsed_s)

    def log_complaints(self) -> None:
        for counter, message in _COMPLAINTS.items():
            count = getattr(self._worker_slot.counters, counter)
            if count > self._complaints_logged[counter]:
                logger.warning(message, self.title, count - self._complaints_logged[counter])
            self._complaints_logged[counter] = count
