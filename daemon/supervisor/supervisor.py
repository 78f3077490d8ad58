"""Start, watch and replace the workers."""

import contextlib
import math
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Final

from ngramd.daemon.corpus.store.editing import compile_editor
from ngramd.daemon.corpus.store.reading import compile_readers
from ngramd.daemon.drafters.dispatch import new_workspaces
from ngramd.daemon.supervisor.children import Child, Worker, fork_child, start_janitor
from ngramd.daemon.supervisor.client_monitor import ClientMonitor
from ngramd.daemon.supervisor.corpus_jobs import CorpusJobs
from ngramd.daemon.supervisor.fleet_member import FleetMember
from ngramd.daemon.supervisor.probe import Probe
from ngramd.daemon.supervisor.progress import showing_progress
from ngramd.daemon.supervisor.switch_keeper import SwitchKeeper
from ngramd.daemon.worker.loop import compile_loop
from ngramd.daemon.worker.state import Limits, new_worker_state
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.host import check_memory, default_memory_limit_bytes
from ngramd.shm.client.calls import compile_entries
from ngramd.shm.client.drafts import compile_unpack
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import events
from ngramd.shm.options import digest_drafters
from ngramd.shm.segment import mailbox
from ngramd.shm.segment.mapping import Segment

TICK_S: Final = 0.1
BOOT_TIMEOUT_S: Final = 30.0
_JOINING_S: Final = 5.0
_STOP_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Supervisor:
    """The supervisor runs a daemon in this process's main thread. The process then ends."""

    def __init__(self, config: DaemonConfig) -> None:
        self._config = config
        self._children: list[Child] = []  # The workers, and any exporter and fleet member.
        self._jobs: CorpusJobs | None = None
        self._is_signalled = False

    def run(self, on_ready: Callable[[list[str]], None]) -> None:
        """Return once asked to stop. Raise `DaemonError` if the daemon cannot run.

        `on_ready` is given the start's warnings, which are in the log too.
        """
        config = self._config
        check_memory(config.corpus_bytes)
        self._handle_signals()
        self._segment = Segment.create(config.name, config.workers, config.group_id)
        self._client_monitor = ClientMonitor(self._segment)
        try:
            warnings = self._boot()
            if not self._should_stop():
                events.info("started: pid %d, %d worker(s)", os.getpid(), config.workers)
                self._segment.control.header.ready = 1
                on_ready(warnings)
            while not self._should_stop():
                self._poll()
        except BaseException:
            try:
                self._shut_down()
            except Exception as error:  # It must not replace the reason for the exit.
                events.error("%s", error)
            raise
        self._shut_down()
        events.info("stopped")

    def _boot(self) -> list[str]:
        config, segment = self._config, self._segment
        if config.is_private:
            start_janitor(config.name)
        _pin(config.cpus)  # The children inherit it.
        if config.metrics_port is not None:
            from ngramd.daemon.supervisor.metrics import Exporter  # It is slow to import.

            self._children.append(Exporter(segment, config))
        memory_bytes = config.memory_limit_bytes or default_memory_limit_bytes(config.corpus_bytes)
        segment.control.header.memory_limit_bytes = memory_bytes
        limits = Limits(memory_bytes, int(config.idle_timeout_s * 1e9), config.busy_poll)
        segment.control.header.drafters_digest = digest_drafters()
        self._jobs = jobs = CorpusJobs(config, segment)
        self._switches = SwitchKeeper(segment.control.switches, config.state_dir)
        fleet = FleetMember(config.fleet, segment, jobs.store) if config.fleet is not None else None
        # All that a child needs is read and compiled now: an upgrade may replace the files later.
        self._workspaces = new_workspaces(jobs.corpus)
        state = new_worker_state(segment, jobs.corpus, self._workspaces, limits)
        loop = _compile(segment)
        if self._should_stop():
            return []
        self._children += [Worker(segment, number, loop, state) for number in range(config.workers)]
        self._keep_children_running()
        jobs.poll()
        with contextlib.closing(Probe(config.name)) as probe:
            if not self._poll_until(probe.try_round_trip, BOOT_TIMEOUT_S):
                raise DaemonError(f"a worker gave no draft in its first {BOOT_TIMEOUT_S:g} s")
        self._poll_until(lambda: jobs.is_loaded)
        self._keep_children_running()
        return jobs.warnings + (self._join(fleet, jobs) if fleet else [])

    def _join(self, fleet: FleetMember, jobs: CorpusJobs) -> list[str]:
        """Join the fleet, and wait briefly for the forgets that this host missed while down."""
        self._children.append(fleet)
        self._poll_until(lambda: fleet.has_caught_up or fleet.problem, _JOINING_S)
        figures = self._segment.control.corpus
        self._poll_until(lambda: not jobs.deleter.needs_purge() or figures.is_deletion_stuck)
        return [f"the fleet cannot be reached yet: {fleet.problem}"] if fleet.problem else []

    def _poll_until(self, is_done: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Poll until `is_done`, or until asked to stop. Return False if the time runs out first."""
        deadline_s = time.monotonic() + timeout_s
        while not is_done() and not self._should_stop():
            if time.monotonic() > deadline_s:
                return False
            self._poll()
        return True

    def _poll(self) -> None:
        self._keep_children_running()
        elapsed_s = self._wait_for_event()
        for child in self._children:
            child.monitor(elapsed_s)
        if self._segment.control.header.ready:
            self._client_monitor.poll()
            self._switches.poll()
        if self._jobs:
            self._jobs.poll()

    def _should_stop(self) -> bool:
        is_orphaned = self._config.owner_pid not in (None, os.getppid())
        return self._is_signalled or is_orphaned or self._segment.control.header.stop_requested > 0

    def _keep_children_running(self) -> None:
        self._segment.control.header.last_tick_unix_ms = time.time_ns() // 1_000_000
        for child in self._children:
            child.keep_running(self._should_stop)

    def _shut_down(self) -> None:
        for child in self._children:
            child.kill()
        for child in self._children:
            child.wait()
        try:
            if self._jobs:
                self._jobs.stop()
        except DaemonError as error:
            mailbox.post_stop_error(self._segment, str(error))
            raise
        finally:
            self._segment.unlink()  # This is last, so that `ngramd stop` waits for the save.

    def _wait_for_event(self) -> float:
        """Wait up to a tick. Return the time, capped so that a host's suspend is not a stall."""
        began_s = time.monotonic()
        if select.select([self._wakeup_fd], [], [], TICK_S)[0]:
            os.read(self._wakeup_fd, 4096)
        return min(time.monotonic() - began_s, TICK_S)

    def _handle_signals(self) -> None:
        """Install handlers that only set a flag and end the wait. The loop in `run` acts on it."""

        def note_stop(*_arguments: object) -> None:
            self._is_signalled = True

        self._wakeup_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_arguments: None)
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, note_stop)


def _compile(segment: Segment) -> Callable[[int], None]:
    """Return the worker loop. Meanwhile, another process puts the rest in the cache."""

    def compile_the_rest() -> None:
        with showing_progress(segment):
            compile_entries()
            compile_editor()
            compile_readers()

    with showing_progress(segment):
        compile_unpack()  # The smallest goes first, so that numba's own start is paid only once.
    child_pid = 0
    with contextlib.suppress(OSError):
        child_pid = fork_child("compiling the client", compile_the_rest)
    try:
        with showing_progress(segment):
            loop = compile_loop()
    finally:
        if child_pid:
            os.waitpid(child_pid, 0)
    compile_the_rest()  # This loads from the cache, if there is one.
    return loop


def _pin(cpus: list[int] | None) -> None:
    if cpus is None:
        return
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
    if missing := set(cpus) - os.sched_getaffinity(0):
        raise DaemonError(f"cannot run on CPU {min(missing)}: it is offline, or not in our cpuset")
