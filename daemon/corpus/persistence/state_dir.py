"""The folder in which one daemon keeps its snapshot, its ledger, its audit log and its settings."""

import contextlib
import fcntl
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from ngramd.daemon.corpus.deletion.ledger import Forgetting, parse_lines
from ngramd.daemon.corpus.persistence.line_files import append_lines
from ngramd.daemon.corpus.persistence.snapshot import (
    PARTIAL_EXTENSION,
    Snapshot,
    encode,
    open_snapshot,
    sync_folder,
    write_atomically,
)
from ngramd.daemon.corpus.store.batch import Batch, SnapshotError
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.segment.locks import ByteLocks

SNAPSHOT_NAME: Final = "corpus.snapshot"
LEDGER_NAME: Final = "forgotten.jsonl"
SETTINGS_NAME: Final = "settings.json"
_SET_ASIDE: Final = f"{SNAPSHOT_NAME}.damaged-"
_SETTINGS_BYTES: Final = 256  # Within one sector, so that a crash leaves the old or the new.


class Settings(NamedTuple):
    """What the folder's last daemon ran with, and how far it got with its ledger."""

    corpus_bytes: int
    retention_s: int | None
    has_fleet: bool
    purged_forgets: int  # So many of the ledger's first lines are carried out in every file.


class FolderInUseError(DaemonError):
    """A running daemon keeps its state there."""


class StateDir:
    """Raises `DaemonError` where the disk fails it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.snapshot = folder / SNAPSHOT_NAME
        self.ledger = folder / LEDGER_NAME
        self.audit_log = folder / "audit.jsonl"
        self.settings = folder / SETTINGS_NAME
        self.warnings: list[str] = []
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = ByteLocks(os.open(folder, os.O_RDONLY))  # No child inherits this.
            fcntl.flock(self._lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            tempfile.TemporaryFile(dir=folder).close()  # Better to fail now than at the stop.
        except BlockingIOError:
            raise FolderInUseError(f"another daemon keeps its state in {folder}") from None
        except OSError as error:
            raise DaemonError(f"cannot keep state in {folder}: {error.strerror}") from None
        self.remove_partial_files()

    @contextlib.contextmanager
    def opened(self) -> Iterator[Snapshot | None]:
        """None if there is no snapshot, or if it was damaged and has been set aside."""
        try:
            with contextlib.ExitStack() as resources:
                snapshot = None
                try:
                    snapshot = resources.enter_context(open_snapshot(self.snapshot))
                except SnapshotError as error:
                    self._set_snapshot_aside(str(error))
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

    @contextlib.contextmanager
    def spooled(self, batches: Iterable[Batch]) -> Iterator[Snapshot]:
        """Keep the batches in a file with no name, from which they can be read more than once."""
        with contextlib.ExitStack() as resources:
            try:
                file = resources.enter_context(tempfile.TemporaryFile(dir=self.folder))
                # Through a buffer of its own, which is dropped if the disk will not take it.
                with open(file.fileno(), "wb", closefd=False) as writer:
                    writer.writelines(encode(batches))
            except OSError as error:
                raise DaemonError(f"cannot write in {self.folder} ({error.strerror})") from None
            yield Snapshot(file, is_dated=True)

    def remove_partial_files(self) -> None:
        """Remove what a process that was killed in mid-save has left."""
        try:
            for path in self.folder.glob(f".{SNAPSHOT_NAME}*{PARTIAL_EXTENSION}"):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise DaemonError(f"cannot remove {error.filename}: {error.strerror}") from None

    def set_aside_files(self) -> list[Path]:
        """Return the snapshots that were found damaged."""
        return sorted(self.folder.glob(f"{_SET_ASIDE}*"))

    def read_ledger(self) -> list[Forgetting]:
        try:
            return list(parse_lines(self.ledger.read_bytes().splitlines(), self.ledger))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise DaemonError(f"cannot read {self.ledger}: {error.strerror}") from None

    def write_ledger(self, forgettings: Sequence[Forgetting]) -> None:
        """Append the forgets that the file lacks, which is all of them if it has been moved."""
        written = set(self.read_ledger())
        if missing := [one.line() for one in forgettings if one not in written]:
            try:
                append_lines(self.ledger, b"".join(missing))
                sync_folder(self.folder)
            except OSError as error:
                raise DaemonError(f"cannot write {self.ledger} ({error.strerror})") from None

    def ledger_version(self) -> int:
        """Return a number that changes when the ledger's file is moved, cut or appended to."""
        try:
            found = self.ledger.stat()
        except OSError:
            return 0
        return hash((found.st_ino, found.st_size))

    def read_settings(self) -> Settings | None:
        """Return None if the folder has none, as one of an earlier release, or they are damaged."""
        try:
            fields = json.loads(self.settings.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        except OSError as error:
            raise DaemonError(f"cannot read {self.settings}: {error.strerror}") from None
        match fields:
            case {
                "corpus_bytes": int(corpus_bytes),
                "retention_s": int() | None as retention_s,
                "has_fleet": bool(has_fleet),
                "purged_forgets": int(purged_forgets),
            }:
                return Settings(corpus_bytes, retention_s, has_fleet, purged_forgets)
        return None

    def write_settings(self, settings: Settings) -> None:
        """Write over the file in place, which a full disk still allows."""
        if settings == self.read_settings():
            return
        text = json.dumps(settings._asdict()).ljust(_SETTINGS_BYTES - 1) + "\n"
        try:
            with open(os.open(self.settings, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(text.encode())
                file.truncate()
                os.fsync(file.fileno())
        except OSError as error:
            raise DaemonError(f"cannot write {self.settings} ({error.strerror})") from None

    def warn(self, warning: str) -> None:
        """Log this, and keep it for whoever gave the command."""
        self.warnings.append(warning)
        logger.warning("%s", warning)

    def _set_snapshot_aside(self, reason: str) -> None:
        names = (self.folder / f"{_SET_ASIDE}{number}" for number in itertools.count(1))
        aside = self.snapshot.rename(next(name for name in names if not os.path.lexists(name)))
        self.warn(
            f"{self.snapshot} is damaged: {reason}. It is set aside as {aside.name}, "
            "and the corpus starts empty."
        )
