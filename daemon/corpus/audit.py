"""A line for each forget, import and export. It has counts, and no name but the operator's."""

import datetime
import json
import logging
from pathlib import Path
from typing import Final

from ngramd.daemon.corpus.ledger import append_durably
from ngramd.shm.errors import DaemonError

_logger: Final = logging.getLogger("ngramd.audit")  # Unlike its parent, it drops no line.


def audit(path: Path | None, action: str, by: object, **details: object) -> None:
    """Into the daemon's log, and into the file if there is one."""
    time = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
    line = json.dumps({"time": time, "action": action, "by": by, **details})
    _logger.info("audit: %s", line)
    if path:
        try:
            append_durably(path, f"{line}\n".encode())
        except OSError as error:
            raise DaemonError(f"cannot write the audit log {path}: {error.strerror}") from None
