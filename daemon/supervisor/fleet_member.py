"""The process that connects this host to its fleet. No fault in it stops the daemon."""

import importlib.util
import os
import pickle
import time
from typing import Final

from ngramd.daemon.corpus.persistence.line_files import memory_file
from ngramd.daemon.corpus.store.corpus import Store
from ngramd.daemon.fleet.address import RAY, FleetAddress
from ngramd.daemon.fleet.log import Log, LogError
from ngramd.daemon.fleet.ray_log import RayLog
from ngramd.daemon.fleet.replication import Handover, Replicator
from ngramd.daemon.supervisor.children import Child, describe_end
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import read_text, write_text

_NICENESS: Final = 10
_PAUSE_S: Final = 0.02
_IDLE_PAUSE_S: Final = 0.1  # This applies once nothing has been sent or received for `_IDLE_S`.
_IDLE_S: Final = 1.0
_RETRY_S: Final = 0.5
# A process that holds deleted responses is replaced, but a busy one may work for this long first.
_LIFE_S_MIN: Final = 2.0


class FleetMember(Child):
    start_interval_s = 2.0
    silence_s_max = 45.0  # A call into Ray may hang forever.

    def __init__(self, url: str, segment: Segment, store: Store) -> None:
        super().__init__("the fleet's process")
        try:
            self._address = FleetAddress.parse(url)
            self._log = open_log(self._address, store.retention_s)
        except ValueError as error:
            raise DaemonError(f"cannot join the fleet: {error}") from None
        self._store, self._figures = store, segment.control.fleet
        self._handover = memory_file("ngramd-fleet")
        write_text(self._figures.address, self._address.shown)

    @property
    def problem(self) -> str:
        return read_text(self._figures.problem)

    @property
    def has_caught_up(self) -> bool:
        return self._figures.synced_unix_ms > 0

    def heartbeat(self) -> int:
        return self._figures.heartbeat

    def note_end(self, exit_code: int) -> None:
        if exit_code == 0:  # It has handed over, and the next is to start at once.
            self.pid, self._started_s = 0, 0.0
            return
        self._handover.write_bytes(b"")
        if not self.problem:
            write_text(self._figures.problem, f"it ended with {describe_end(exit_code)}")
        super().note_end(exit_code)

    def serve(self) -> None:
        """Replicate until this process holds forgotten or expired responses, and then hand over."""
        os.nice(_NICENESS)
        handed = self._handover.read_bytes()
        handover: Handover | None = pickle.loads(handed) if handed else None
        replicator = Replicator(self._log, self._store, self._figures, handover)
        pause_s, earliest_end_s = self._do_round(replicator), time.monotonic() + _LIFE_S_MIN
        while not replicator.must_hand_over(pause_s > 0, time.monotonic() > earliest_end_s):
            time.sleep(pause_s)
            pause_s = self._do_round(replicator)
        self._handover.write_bytes(pickle.dumps(replicator.hand_over()))

    def _do_round(self, replicator: Replicator) -> float:
        """Make one round trip to the log, and return how long to wait before the next."""
        self._figures.heartbeat += 1
        try:
            if replicator.do_round():
                return 0
        except (LogError, DaemonError) as error:
            self._note_problem(self._address.without_secrets(str(error)))
            replicator.start_over()
            return _RETRY_S
        self._note_problem("")
        return _IDLE_PAUSE_S if time.monotonic() - replicator.moved_s > _IDLE_S else _PAUSE_S

    def _note_problem(self, problem: str) -> None:
        if problem and not self.problem:
            logger.warning("out of touch with the fleet at %s: %r", self._address.shown, problem)
        elif self.problem and not problem:
            logger.info("in touch with the fleet at %s", self._address.shown)
        write_text(self._figures.problem, problem)


def open_log(address: FleetAddress, retention_s: int | None = None) -> Log:
    """Return the address's back end, not yet connected, or raise `ValueError`."""
    package = RAY if address.scheme == RAY else "redis"
    if importlib.util.find_spec(package) is None:
        raise ValueError(f"it needs the {package} package: pip install 'ngramd[{package}]'")
    if package == RAY:
        return RayLog(address)
    from ngramd.daemon.fleet.redis_log import RedisLog

    try:
        return RedisLog(address, retention_s)
    except ValueError as error:
        raise ValueError(address.without_secrets(str(error))) from None
