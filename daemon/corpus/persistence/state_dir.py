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

from ngramd.daemon.corpus.deletion.ledger import Forget, parse_lines
from ngramd.daemon.corpus.persistence import snapshot as snapshots
from ngramd.daemon.corpus.persistence.line_files import append_lines
from ngramd.daemon.corpus.persistence.snapshot import Snapshot, encode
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
    """The settings of the folder's last daemon, and its progress through the ledger."""

    corpus_bytes: int
    retention_s: int | None
    has_fleet: bool
    purged_forgets: int  # How many of the ledger's first forgets have been applied to every file.


class FolderInUseError(DaemonError):
    """A running daemon has locked the state folder."""


class StateDir:
    """A locked state folder. Its methods report disk errors as `DaemonError`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.snapshot = folder / SNAPSHOT_NAME
        self.ledger = folder / LEDGER_NAME
        self.audit_log = folder / "audit.jsonl"
        self.settings = folder / SETTINGS_NAME
        self.warnings: list[str] = []
        with _disk_errors(f"cannot keep state in {folder}"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = ByteLocks(os.open(folder, os.O_RDONLY))  # No child inherits this.
            try:
                fcntl.flock(self._lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderInUseError(f"another daemon keeps its state in {folder}") from None
            tempfile.TemporaryFile(dir=folder).close()  # Better to fail now than at the stop.
        self.remove_partial_files()

    @contextlib.contextmanager
    def opened(self) -> Iterator[Snapshot | None]:
        """Open the snapshot. Yield None if it is missing, or is damaged and has been set aside."""
        with _disk_errors(f"cannot load {self.snapshot}"), contextlib.ExitStack() as resources:
            snapshot = None
            try:
                snapshot = resources.enter_context(snapshots.open_snapshot(self.snapshot))
            except SnapshotError as error:
                self._set_snapshot_aside(str(error))
            except FileNotFoundError:
                pass
            yield snapshot

    def save(self, batches: Iterable[Batch]) -> None:
        with _disk_errors(f"cannot save {self.snapshot}", ", so it is as it was"):
            snapshots.write_atomically(self.snapshot, encode(batches))

    @contextlib.contextmanager
    def spooled(self, batches: Iterable[Batch]) -> Iterator[Snapshot]:
        """Keep the batches in a file with no name, from which they can be read more than once."""
        with contextlib.ExitStack() as resources:
            with _disk_errors(f"cannot write in {self.folder}"):
                file = resources.enter_context(tempfile.TemporaryFile(dir=self.folder))
                # A separate buffer is dropped on failure, so closing `file` cannot fail again.
                with open(file.fileno(), "wb", closefd=False) as writer:
                    writer.writelines(encode(batches))
            yield Snapshot(file)

    def remove_partial_files(self) -> None:
        """Remove what a process that was killed in mid-save has left."""
        with _disk_errors(f"cannot remove a partial snapshot in {self.folder}"):
            for path in self.folder.glob(f".{SNAPSHOT_NAME}*{snapshots.PARTIAL_EXTENSION}"):
                path.unlink(missing_ok=True)

    def set_aside_files(self) -> list[Path]:
        """Return the snapshots that were found damaged."""
        return sorted(self.folder.glob(f"{_SET_ASIDE}*"))

    def read_ledger(self) -> list[Forget]:
        with _disk_errors(f"cannot read {self.ledger}"), contextlib.suppress(FileNotFoundError):
            return list(parse_lines(self.ledger.read_bytes().splitlines(), self.ledger))
        return []

    def write_ledger(self, forgets: Sequence[Forget]) -> None:
        """Append the forgets that the file lacks, which is all of them if it has been moved."""
        written = set(self.read_ledger())
        if missing := [one.line() for one in forgets if one not in written]:
            with _disk_errors(f"cannot write {self.ledger}"):
                append_lines(self.ledger, b"".join(missing))
                snapshots.sync_folder(self.folder)

    def ledger_version(self) -> int:
        """Return a number that changes when the ledger's file is moved, cut or appended to."""
        try:
            found = self.ledger.stat()
        except OSError:
            return 0
        return hash((found.st_ino, found.st_size))

    def read_settings(self) -> Settings | None:
        """Return the settings, or None if they are damaged or an earlier release left none."""
        with _disk_errors(f"cannot read {self.settings}"):
            try:
                fields = json.loads(self.settings.read_bytes())
            except (FileNotFoundError, ValueError):
                return None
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
        with _disk_errors(f"cannot write {self.settings}"):
            descriptor = os.open(self.settings, os.O_WRONLY | os.O_CREAT, 0o600)
            with open(descriptor, "wb") as file:
                file.write(text.encode())
                file.truncate()
                os.fsync(descriptor)

    def warn(self, warning: str) -> None:
        """Log a warning, and keep it for whoever gave the command."""
        self.warnings.append(warning)
        logger.warning("%s", warning)

    def _set_snapshot_aside(self, reason: str) -> None:
        names = (self.folder / f"{_SET_ASIDE}{number}" for number in itertools.count(1))
        aside = self.snapshot.rename(next(name for name in names if not os.path.lexists(name)))
        self.warn(
            f"{self.snapshot} is damaged: {reason}. It is set aside as {aside.name}, "
            "and the corpus starts empty."
        )


def has_saved_state(folder: Path) -> bool:
    patterns = f"{SNAPSHOT_NAME}*", LEDGER_NAME, SETTINGS_NAME
    return any(any(folder.glob(pattern)) for pattern in patterns)


@contextlib.contextmanager
def _disk_errors(failure: str, consequence: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DaemonError(f"{failure} ({error.strerror}){consequence}") from None
