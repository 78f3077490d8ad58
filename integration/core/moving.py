"""Move an engine from its private fallback daemon to the host's daemon, once that has started.

A thread does all the work, so no step waits and an idle engine moves too. Replicas that share a
fallback daemon move independently. The one that started it hands the stored responses over when
the last has left.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Final

from ngramd.shm.admin.control import is_usable, problems_of
from ngramd.shm.admin.corpus import Imported, export_corpus, import_snapshot
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.admin.switches import read_switches, set_switch
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.errors import DaemonError, NotReadyError, NotRunningError
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import MAILBOX_LOCK_BYTE

_POLL_S: Final = 0.5
_RETRY_S_MAX: Final = 10.0  # The wait doubles after each failure, up to this.
_JOIN_TIMEOUT_S: Final = 2.0  # The thread may be waiting for a daemon that hangs.


@contextlib.contextmanager
def moving_to(
    name: str, client: EngineClient, fallback: PrivateDaemon, logger: logging.Logger
) -> Iterator[None]:
    """Watch for the daemon `name` until the context ends, or is garbage-collected."""
    move = _Move(name, client, fallback, logger)
    thread = threading.Thread(target=move.run, name="ngramd-move", daemon=True)
    thread.start()
    try:
        yield
    finally:
        move.cancelled.set()
        if thread is not threading.current_thread():  # The collector may run on any thread.
            thread.join(_JOIN_TIMEOUT_S)


class _Move:
    def __init__(
        self, name: str, client: EngineClient, fallback: PrivateDaemon, logger: logging.Logger
    ) -> None:
        self._name, self._client, self._fallback, self._logger = name, client, fallback, logger
        self._erasures = 0
        self.cancelled = threading.Event()

    def run(self) -> None:
        self._repeat(self._try_switch, f"move to the daemon {self._name!r}")
        self._repeat(self._try_end_fallback, f"hand its responses to the daemon {self._name!r}")

    def _repeat(self, attempt: Callable[[], bool], task: str) -> None:
        """Call `attempt` until it succeeds, and log each new kind of failure."""
        wait_s, last_fault = _POLL_S, ""
        while not self.cancelled.wait(wait_s):
            try:
                if attempt():
                    return
                wait_s = _POLL_S
            except (DaemonError, OSError, MemoryError) as error:
                if str(error) != last_fault and not self.cancelled.is_set():
                    self._logger.warning("ngramd cannot yet %s: %s", task, error)
                wait_s, last_fault = min(2 * wait_s, _RETRY_S_MAX), str(error)

    def _try_switch(self) -> bool:
        if self._wait_out_forgets() or not (segment := _attach_if_ready(self._name)):
            return False
        try:
            segment.check_trust()
            if problems := problems_of(segment):
                raise DaemonError("; ".join(problems))
            self._carry_switches(segment)
            self._client.switch_daemon(segment)
        except BaseException:
            segment.close()
            raise
        self._logger.info("ngramd moved to the daemon %r, which has started", self._name)
        return True

    def _carry_switches(self, target: Segment) -> None:
        """Keep an engine that was switched off from turning on by moving."""
        if segment := _attach_if_ready(self._fallback.name):
            with contextlib.closing(segment):
                switches = read_switches(segment.control.switches)
            for engine in switches.keys() - read_switches(target.control.switches).keys():
                set_switch(self._name, engine, switches[engine])

    def _wait_out_forgets(self) -> bool:
        """Return whether the fallback daemon had a new forget, once the open responses have ended.

        The new daemon knows nothing of that forget, and would store the responses that it covers
        if they were still open at the switch.
        """
        if not (segment := _attach_if_ready(self._fallback.name)):
            return False
        with contextlib.closing(segment):
            before, self._erasures = self._erasures, _count_erasures(segment)
        if self._erasures == before:
            return False
        for waits, _ in enumerate(self._client.watch_open_responses()):
            if waits == 0:
                self._logger.info("ngramd will not move until responses that a forget covers end")
            if self.cancelled.wait(_POLL_S):
                break
        return True

    def _try_end_fallback(self) -> bool:
        if not self._client.has_left_former_daemon():
            return False
        if self._fallback.is_ours:
            try:
                imported = try_hand_over(self._fallback, self._name)
            except NotRunningError:
                if is_usable(self._fallback.name):  # So it is the new daemon that has gone.
                    raise
            else:
                if imported is None:
                    return False
                self._logger.info(
                    "ngramd handed %d response(s) to the daemon %r, and stopped the private daemon",
                    *(imported.responses, self._name),
                )
        self._fallback.close()
        return True


def try_hand_over(source: PrivateDaemon, target_name: str) -> Imported | None:
    """Import all that `source` holds into the target, and then stop `source`.

    Return None, with `source` still running, if it is in use. Responses keep their ids and ages,
    so a second try stores nothing twice, and the target's forgets and retention apply to them.
    """
    with contextlib.closing(Segment.attach(source.name, timeout_s=0)) as segment:
        if _has_clients(segment):
            return None
        erasures = _count_erasures(segment)
        snapshot = list(export_corpus(source.name))
        # No forget may succeed at the source from here on, as it would miss this copy.
        if not segment.locks.try_lock(MAILBOX_LOCK_BYTE) or _count_erasures(segment) != erasures:
            return None
        imported = import_snapshot(target_name, snapshot)
        if _has_clients(segment):
            return None
        source.close()
        return imported


def _has_clients(segment: Segment) -> bool:
    return any(client_slot.pid for client_slot in segment.control.clients)


def _count_erasures(segment: Segment) -> int:
    """Return a counter that every forget command increments before it is answered."""
    return int(segment.control.workers[0].wipes_asked)


def _attach_if_ready(name: str) -> Segment | None:
    try:
        return Segment.attach(name, timeout_s=0)
    except (NotRunningError, NotReadyError):
        return None
