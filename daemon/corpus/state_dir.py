"""The folder in which one daemon keeps its snapshot, its ledger and its audit log."""

import contextlib
import fcntl
import itertools
import json
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final

from ngramd.daemon.corpus.batch import Batch, SnapshotError
from ngramd.daemon.corpus.ledger import Forgetting, Ledger
from ngramd.daemon.corpus.snapshot import (
    PARTIAL_EXTENSION,
    Snapshot,
    encode,
    open_snapshot,
    write_atomically,
)
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.namespaces import stem_of
from ngramd.shm.segment.locks import ByteLocks

SNAPSHOT_NAME: Final = "corpus.snapshot"
LEDGER_NAME: Final = "forgotten.jsonl"
_SET_ASIDE: Final = f"{SNAPSHOT_NAME}.damaged-"


class FolderInUseError(DaemonError):
    """A running daemon keeps its state there."""


class StateDir:
    """Raises `DaemonError` where the disk fails it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.snapshot = folder / SNAPSHOT_NAME
        self.ledger = folder / LEDGER_NAME
        self.audit_log = folder / "audit.jsonl"
        self.warnings: list[str] = []
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = ByteLocks(os.open(folder, os.O_RDONLY))  # No child inherits this.
            fcntl.flock(self._lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            tempfile.TemporaryFile(dir=folder).close()  # Better to fail now than at the stop.
            self.remove_partial_files()
        except BlockingIOError:
            raise FolderInUseError(f"another daemon keeps its state in {folder}") from None
        except OSError as error:
            raise DaemonError(f"cannot keep state in {folder}: {error.strerror}") from None

    @contextlib.contextmanager
    def opened(self) -> Iterator[Snapshot | None]:
        """None if there is no snapshot, or if it was damaged and has been set aside."""
        try:
            with contextlib.ExitStack() as resources:
                snapshot = None
                try:
                    snapshot = resources.enter_context(open_snapshot(self.snapshot))
                except SnapshotError as error:
                    self._set_aside(str(error))
                except FileNotFoundError:
                    pass
                yield snapshot
        except OSError as error:
            raise DaemonError(f"cannot load {self.snapshot}: {error.strerror}") from None

    def save(self, batches: Iterable[Batch]) -> None:
        try:
            write_atomically(self.snapshot, encode(batches))
        except OSError as error:
            raise DaemonError(
                f"cannot save {self.snapshot} ({error.strerror}), so it is as it was"
            ) from None

    def remove_partial_files(self) -> None:
        """A process that is killed in mid-save leaves one."""
        for path in self.folder.glob(f".{SNAPSHOT_NAME}*{PARTIAL_EXTENSION}"):
            path.unlink(missing_ok=True)

    def purge_set_aside(
        self, ledger: Ledger, new: Sequence[Forgetting], was_held: bool, expired_until_ms: int
    ) -> None:
        """A file that cannot be read goes whole, if the corpus held the name or the file does."""
        for path in sorted(self.folder.glob(f"{_SET_ASIDE}*")):
            try:
                times = path.stat()
                if times.st_mtime_ns // 1_000_000 <= expired_until_ms:
                    self._remove(path, "all in it has expired")
                elif new and _rewrite(path, ledger):
                    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
                elif new and (was_held or _mentions(path, new)):
                    self._remove(path, "it cannot be read, and may hold what is to be forgotten")
            except OSError as error:
                raise DaemonError(f"cannot purge {path}: {error.strerror}") from None

    def _remove(self, path: Path, reason: str) -> None:
        path.unlink()
        self.warnings.append(f"{path} is removed: {reason}")
        logger.warning("%s", self.warnings[-1])

    def _set_aside(self, reason: str) -> None:
        names = (self.folder / f"{_SET_ASIDE}{number}" for number in itertools.count(1))
        aside = self.snapshot.rename(next(name for name in names if not os.path.lexists(name)))
        self.warnings.append(
            f"{self.snapshot} is damaged: {reason}. It is set aside as {aside.name}"
        )
        logger.warning("%s, and the corpus starts empty", self.warnings[-1])


def unforgotten(snapshot: Snapshot, ledger: Ledger) -> Iterator[Batch]:
    return (batch.only(~ledger.covers(batch, snapshot.is_dated)) for batch in snapshot.batches())


def _rewrite(path: Path, ledger: Ledger) -> bool:
    try:
        with open_snapshot(path) as snapshot:
            write_atomically(path, encode(unforgotten(snapshot, ledger)))
    except SnapshotError:
        return False
    return True


def _mentions(path: Path, forgettings: Sequence[Forgetting]) -> bool:
    if path.stat().st_size == 0:
        return False
    names = {stem_of(name) for forgetting in forgettings for name in forgetting.spellings()}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return any(data.find(json.dumps(name)[:-1].encode()) >= 0 for name in names)
