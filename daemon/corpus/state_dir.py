"""The folder in which one daemon keeps its snapshot."""

import fcntl
import itertools
import os
import tempfile
from pathlib import Path
from typing import Final

from ngramd.daemon.corpus.contents import Contents
from ngramd.daemon.corpus.snapshot import (
    PARTIAL_EXTENSION,
    SnapshotError,
    encode,
    read_snapshot,
    write_atomically,
)
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.segment.locks import ByteLocks

SNAPSHOT_NAME: Final = "corpus.snapshot"


class StateDir:
    """Raises `DaemonError` where the disk fails it."""

    def __init__(self, folder: Path) -> None:
        self.snapshot = folder / SNAPSHOT_NAME
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = ByteLocks(os.open(folder, os.O_RDONLY))  # No child inherits this.
            fcntl.flock(self._lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            tempfile.TemporaryFile(dir=folder).close()  # Better to fail now than at the stop.
            self.remove_partial_files()
        except BlockingIOError:
            raise DaemonError(f"another daemon keeps its state in {folder}") from None
        except OSError as error:
            raise DaemonError(f"cannot keep state in {folder}: {error.strerror}") from None

    def load(self) -> Contents | str | None:
        """The snapshot, or the message that it was set aside, or None if there is none."""
        try:
            try:
                return read_snapshot(self.snapshot)
            except SnapshotError as error:
                return self._set_aside(str(error))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise DaemonError(f"cannot load {self.snapshot}: {error.strerror}") from None

    def save(self, contents: Contents) -> None:
        try:
            write_atomically(self.snapshot, encode(contents))
        except OSError as error:
            raise DaemonError(
                f"cannot save {self.snapshot} ({error.strerror}), so it is as it was"
            ) from None

    def remove_partial_files(self) -> None:
        """A process that is killed in mid-save leaves one."""
        for path in self.snapshot.parent.glob(f".{SNAPSHOT_NAME}.*{PARTIAL_EXTENSION}"):
            path.unlink(missing_ok=True)

    def _set_aside(self, reason: str) -> str:
        names = (Path(f"{self.snapshot}.damaged-{number}") for number in itertools.count(1))
        aside = self.snapshot.rename(next(name for name in names if not os.path.lexists(name)))
        message = f"{self.snapshot} is damaged: {reason}. It is set aside as {aside.name}"
        logger.warning("%s, and the corpus starts empty", message)
        return message
