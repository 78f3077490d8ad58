"""Start, watch and replace the workers."""

import contextlib
import logging
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from typing import IO, Final

from ngramd.daemon.loop import compile_loop
from ngramd.daemon.probe import Probe
from ngramd.daemon.worker import Worker
from ngramd.shm.errors import DaemonError
from ngramd.shm.seats import vacate_abandoned_seats
from ngramd.shm.segment import Segment

TICK_S: Final = 0.1
SILENCE_S_MAX: Final = 5.0
BOOT_TIMEOUT_S: Final = 30.0
FAILED_BOOTS_MAX: Final = 5  # In a row, of one worker.
_STOP_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

logger = logging.getLogger("ngramd")


def log_to(stream: IO[str] | None, name: str) -> None:
    """Send this process's log, and its workers', to `stream` or else to standard error."""
    logging.basicConfig(stream=stream, format=f"%(asctime)s ngramd[{name}]: %(message)s")
    logger.setLevel(logging.INFO)


class Supervisor:
    """Runs a daemon in this process's main thread."""

    def __init__(self, name: str, workers: int, owner_pid: int | None = None) -> None:
        """With `owner_pid`, the daemon ends as soon as that process is no longer its parent."""
        self._name = name
        self._worker_count = workers
        self._owner_pid = owner_pid
        self._workers: list[Worker] = []
        self._failed_boots = [0] * workers
        self._is_signalled = False

    def run(self, on_ready: Callable[[], None]) -> None:
        """Return once asked to stop. Raise `DaemonError` if the daemon cannot run."""
        with self._signals_handled():
            self._segment = Segment.create(self._name, self._worker_count)
            try:
                self._boot()
                if not self._should_stop():
                    self._segment.control.header.ready = 1
                    on_ready()
                while not self._should_stop():
                    self._replace_dead_workers()
                    self._kill_stalled_workers(elapsed_s=self._wait_for_event())
                    self._reclaim_dead_clients()
            finally:
                self._stop_workers()
                self._segment.unlink()

    def _boot(self) -> None:
        loop = compile_loop()  # Before the forks, so that no worker ever compiles.
        if self._should_stop():
            return
        self._workers = [Worker(self._segment, n, loop) for n in range(self._worker_count)]
        for worker in self._workers:
            worker.start()
        # The probe also leaves the client's code in the cache, for the engines to load.
        with contextlib.closing(Probe(self._name)) as probe:
            deadline = time.monotonic() + BOOT_TIMEOUT_S
            while not probe.try_round_trip() and not self._should_stop():
                if time.monotonic() > deadline:
                    raise DaemonError(f"a worker gave no draft in its first {BOOT_TIMEOUT_S:g} s")
                self._replace_dead_workers()
                self._wait_for_event()
        for worker in self._workers:  # They are idle, and the probe's drafts are no one's traffic.
            worker.block.counters.drafts = 0

    def _should_stop(self) -> bool:
        is_orphaned = self._owner_pid is not None and os.getppid() != self._owner_pid
        return self._is_signalled or is_orphaned or self._segment.control.header.stop_requested > 0

    def _replace_dead_workers(self) -> None:
        for worker in self._workers:
            exit_code = worker.reap()
            if exit_code is None:
                continue
            ending = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
            failed_boots = 0 if worker.has_booted else self._failed_boots[worker.number] + 1
            self._failed_boots[worker.number] = failed_boots
            if failed_boots == FAILED_BOOTS_MAX:
                raise DaemonError(f"worker {worker.number} cannot boot: it ends with {ending}")
            logger.warning("worker %d ended with %s; starting another", worker.number, ending)
            worker.block.restarts += 1
            worker.start()

    def _kill_stalled_workers(self, elapsed_s: float) -> None:
        for worker in self._workers:
            if worker.measure_silence(elapsed_s) > SILENCE_S_MAX:
                logger.warning("worker %d is stalled; killing it", worker.number)
                worker.kill()

    def _reclaim_dead_clients(self) -> None:
        for pid in vacate_abandoned_seats(self._segment):
            logger.info("client %d died; its requests are freed", pid)

    def _stop_workers(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.reap(wait=True)

    def _wait_for_event(self) -> float:
        """Return the time waited, but at most a tick: a suspended host is no stalled worker."""
        began_s = time.monotonic()
        if select.select([self._wakeup_fd], [], [], TICK_S)[0]:
            os.read(self._wakeup_fd, 4096)
        return min(time.monotonic() - began_s, TICK_S)

    @contextlib.contextmanager
    def _signals_handled(self) -> Iterator[None]:
        """Handlers only take a note and end the wait; the loop in `run` acts."""

        def note_stop(*_arguments: object) -> None:
            self._is_signalled = True

        self._wakeup_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_arguments: None)
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, note_stop)
        try:
            yield
        finally:
            signal.set_wakeup_fd(-1)
            os.close(write_fd)
            os.close(self._wakeup_fd)
