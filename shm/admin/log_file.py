"""Choose and open the file that a daemon logs to. It holds tenants' names, so it is private."""

import contextlib
import errno
import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Final

DEFAULT_LOG_BYTES_MAX: Final = 16 << 20


def open_log_file(path: str | Path) -> int:
    """Return a descriptor that appends to the file.

    A file that others can access is changed to mode 0600. One that is shared only with a group, as
    by logrotate's `create 0640`, keeps its mode.
    """
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY, 0o600)
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISREG(mode) and mode & stat.S_IRWXO:
        try:
            os.fchmod(descriptor, 0o600)
        except OSError:
            os.close(descriptor)
            cause = "everyone has access to it, and this user cannot change that"
            raise PermissionError(errno.EPERM, cause, str(path)) from None
    return descriptor


def open_default_log_file(name: str) -> tuple[Path, int] | None:
    """Open a log in the first usable default folder. Return its path and descriptor, or None."""
    for folder in _default_folders():
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            found = folder.lstat()  # In /tmp, another user may have made it first.
            if found.st_uid == os.geteuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                path = folder / f"{name}@{socket.gethostname()}.log"  # Hosts may share a home.
                return path, open_log_file(path)
    return None


def _default_folders() -> Iterator[Path]:
    if (state_home := Path(os.environ.get("XDG_STATE_HOME", ""))).is_absolute():
        yield state_home / "ngramd"
    elif (home := Path(os.path.expanduser("~"))).is_absolute():
        with contextlib.suppress(OSError):
            if home.stat().st_uid == os.geteuid():  # Under sudo, it may be another user's.
                yield home / ".local" / "state" / "ngramd"
    with contextlib.suppress(OSError):
        yield Path(tempfile.gettempdir(), f"ngramd-{os.geteuid()}")
