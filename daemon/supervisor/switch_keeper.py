"""Keep the engines' switches in the state folder, and log each change."""

import json
import time
from pathlib import Path
from typing import Final

from ngramd.daemon.corpus.persistence.snapshot import write_atomically
from ngramd.shm.admin.switches import Switch, describe, read_switches, write_switch
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import events, logger
from ngramd.shm.wire.layout import Switches, write_text

SWITCHES_NAME: Final = "engines.json"
_RETRY_S: Final = 5.0


class SwitchKeeper:
    def __init__(self, table: Switches, folder: str | None) -> None:
        """Load the saved switches. A damaged file stops the start, or an engine might turn on."""
        self._table, self._path = table, Path(folder, SWITCHES_NAME) if folder else None
        self._retry_s: float | None = None
        try:
            if self._path and self._path.exists():
                for engine, fields in json.loads(self._path.read_bytes()).items():
                    write_switch(table, engine, Switch(**fields))
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise DaemonError(
                f"cannot read the engines' switches in {self._path}: {error}. Mend that file, or "
                "remove it and set them again."
            ) from None
        self._known, table.tried_serial = read_switches(table), table.serial

    def poll(self) -> None:
        serial, is_due = self._table.serial, time.monotonic() > (self._retry_s or float("inf"))
        if serial != self._table.tried_serial or is_due:
            switches = read_switches(self._table)
            for engine in sorted(switches.keys() | self._known.keys()):
                if switches.get(engine) != self._known.get(engine):
                    events.info("the engine %r is %s", engine, describe(switches.get(engine)))
            self._known = switches
            self._save()
            self._table.tried_serial = serial

    def _save(self) -> None:
        problem, self._retry_s = "", None
        try:
            if self._path:
                fields = {engine: switch._asdict() for engine, switch in self._known.items()}
                write_atomically(self._path, [json.dumps(fields, indent=2).encode(), b"\n"])
        except OSError as error:
            problem = f"cannot write {SWITCHES_NAME} in the state folder ({error.strerror})"
            self._retry_s = time.monotonic() + _RETRY_S
            logger.error("%s", problem)
        write_text(self._table.problem, problem)
