"""Record each forget, import and export: its counts, and only the name that the operator gave."""

import datetime
import fcntl
import json
from pathlib import Path

from ngramd.daemon.corpus.persistence.line_files import append_lines, memory_file
from ngramd.shm.log import events, logger


class AuditLog:
    """An audit log writes to the daemon's log, and to a file if there is a state folder.

    A line that cannot be written waits in memory, so that a full disk stops no export.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._waiting = memory_file("ngramd-audit")

    def add(self, action: str, by: object, **details: object) -> None:
        time = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
        line = json.dumps({"time": time, "action": action, "by": by, **details})
        events.info("audit: %s", line)
        self.flush(f"{line}\n".encode())

    def flush(self, new_lines: bytes = b"") -> None:
        """Try to append the waiting lines to the file, followed by `new_lines`."""
        if self._path is None:
            return
        with self._waiting.open("a+b", buffering=0) as waiting:
            fcntl.flock(waiting, fcntl.LOCK_EX)
            waiting.write(new_lines)
            try:
                if lines := self._waiting.read_bytes():
                    append_lines(self._path, lines)
                    waiting.truncate(0)
            except OSError as error:
                logger.warning("cannot write %s yet: %s", self._path, error.strerror)
