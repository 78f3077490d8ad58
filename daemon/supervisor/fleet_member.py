"""The process that speaks for this host in its fleet. Nothing that befalls it stops the daemon."""

import importlib.util
import os
import time
from typing import Final

from ngramd.daemon.corpus.store import Store
from ngramd.daemon.fleet.address import RAY, FleetAddress
from ngramd.daemon.fleet.log import Log, LogError
from ngramd.daemon.fleet.ray_log import RayLog
from ngramd.daemon.fleet.replication import Replicator
from ngramd.daemon.supervisor.children import Child, Silence, describe_end
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import read_text, write_text

_NICENESS: Final = 10
_PAUSE_S: Final = 0.02
_IDLE_PAUSE_S: Final = 0.1  # Once nothing has moved for `_IDLE_S`.
_IDLE_S: Final = 1.0
_RETRY_S: Final = 0.5
_SILENCE_S_MAX: Final = 45.0  # A call of Ray's may hang for good.


class FleetMember(Child):
    start_interval_s = 2.0

    def __init__(self, url: str, segment: Segment, store: Store) -> None:
        super().__init__("the fleet's process")
        try:
            self._address = FleetAddress.parse(url)
            self._log = open_log(self._address)
        except ValueError as error:
            raise DaemonError(f"cannot join the fleet: {error}") from None
        self._store, self._figures = store, segment.control.fleet
        self._silence = Silence(_SILENCE_S_MAX)
        write_text(self._figures.address, self._address.shown)

    @property
    def problem(self) -> str:
        return read_text(self._figures.problem)

    @property
    def has_caught_up(self) -> bool:
        return self._figures.synced_unix_ms > 0

    def has_booted(self) -> bool:
        return True

    def start(self) -> None:
        self._silence.begin()
        super().start()

    def note_end(self, exit_code: int) -> None:
        write_text(
            self._figures.problem, self.problem or f"it ended with {describe_end(exit_code)}"
        )
        super().note_end(exit_code)

    def kill_if_stalled(self, elapsed_s: float) -> None:
        self.kill_if_silent(self._silence, self._figures.heartbeat, elapsed_s)

    def serve(self) -> None:
        os.nice(_NICENESS)
        replicator = Replicator(self._log, self._store, self._figures)
        while True:
            self._figures.heartbeat += 1
            synced_ms = self._figures.synced_unix_ms
            try:
                is_urgent = replicator.do_round()
            except (LogError, DaemonError) as error:
                self._note_problem(self._address.without_secrets(str(error)))
                replicator.start_over()
                time.sleep(_RETRY_S)
                continue
            if not is_urgent:
                if self._figures.synced_unix_ms != synced_ms:
                    self._note_problem("")
                is_idle = time.monotonic() - replicator.moved_s > _IDLE_S
                time.sleep(_IDLE_PAUSE_S if is_idle else _PAUSE_S)

    def _note_problem(self, problem: str) -> None:
        if problem and not self.problem:
            logger.warning("out of touch with the fleet at %s: %r", self._address.shown, problem)
        elif self.problem and not problem:
            logger.info("in touch with the fleet at %s", self._address.shown)
        write_text(self._figures.problem, problem)


def open_log(address: FleetAddress) -> Log:
    package = RAY if address.scheme == RAY else "redis"
    if importlib.util.find_spec(package) is None:
        raise ValueError(f"it needs the {package} package: pip install 'ngramd[{package}]'")
    if package == RAY:
        return RayLog(address)
    from ngramd.daemon.fleet.redis_log import RedisLog

    try:
        return RedisLog(address)
    except ValueError as error:
        raise ValueError(address.without_secrets(str(error))) from None
