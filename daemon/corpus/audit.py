"""A line for each forget, import and export. It has counts, and no name but the operator's."""

import datetime
import json
from pathlib import Path

from ngramd.daemon.corpus.ledger import append_durably
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import events


def audit(path: Path | None, action: str, by: object, **details: object) -> None:
    """Into the daemon's log, and into the file if there is one."""
    time = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
    line = json.dumps({"time": time, "action": action, "by": by, **details})
    events.info("audit: %s", line)
    if path:
        try:
            append_durably(path, f"{line}\n".encode())
        except OSError as error:
            raise DaemonError(f"cannot write the audit log {path}: {error.strerror}") from None
