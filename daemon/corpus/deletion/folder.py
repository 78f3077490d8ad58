"""Delete what is forgotten or has expired from a state folder, a running daemon's or not."""

import json
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ngramd.daemon.corpus.deletion.coverage import record_forget
from ngramd.daemon.corpus.deletion.ledger import Forgetting, Ledger
from ngramd.daemon.corpus.persistence.audit import AuditLog
from ngramd.daemon.corpus.persistence.snapshot import (
    Snapshot,
    encode,
    open_snapshot,
    write_atomically,
)
from ngramd.daemon.corpus.persistence.state_dir import (
    LEDGER_NAME,
    SETTINGS_NAME,
    SNAPSHOT_NAME,
    StateDir,
)
from ngramd.daemon.corpus.store.batch import Batch, SnapshotError
from ngramd.daemon.corpus.store.headers import IS_PINNED
from ngramd.daemon.corpus.store.layout import NEVER_MS
from ngramd.shm.errors import DaemonError
from ngramd.shm.namespaces import NESTING, SCOPE_MARK, Forgotten, stem_of


def forget_in_folder(folder: Path, name: str, is_recursive: bool) -> Forgotten:
    """Carry out a forget in the folder of a daemon that is stopped."""
    ours = f"{SNAPSHOT_NAME}*", LEDGER_NAME, SETTINGS_NAME
    if not any(any(folder.glob(pattern)) for pattern in ours):
        raise DaemonError(f"{str(folder)!a} is not a folder in which a daemon has saved a corpus")
    state_dir = StateDir(folder)
    try:
        return _forget(state_dir, name, is_recursive)
    finally:
        if os.geteuid() == 0:  # Or the daemon's own user could not read what root has written.
            owner, written = folder.stat(), [state_dir.ledger, state_dir.audit_log]
            for path in filter(os.path.lexists, [*written, *folder.glob(f"{SNAPSHOT_NAME}*")]):
                os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def count_purged(state_dir: StateDir, ledger: Ledger) -> int:
    """Return how many of the ledger's first forgets are known to be carried out in the folder."""
    settings = state_dir.read_settings()
    count = settings.purged_forgets if settings else 0
    return count if 0 <= count <= len(ledger.forgettings) else 0


def attempt_all(*steps: Callable[[], object]) -> None:
    """Run every step even if an earlier one fails, and then raise `DaemonError` for them all."""
    faults = []
    for step in steps:
        try:
            step()
        except DaemonError as error:
            faults.append(str(error))
    if faults:
        raise DaemonError("; ".join(faults))


def purge_set_aside(
    state_dir: StateDir,
    ledger: Ledger,
    new: Sequence[Forgetting],
    was_held: bool,
    expired_until_ms: int,
) -> int:
    """Rewrite each set-aside snapshot without what has lapsed, and return the oldest time left.

    A file that cannot be read goes whole: once it is older than the retention, or if it has the
    name of a `new` forget, or the corpus held that name and the file's copy of it may be damaged.
    """
    oldest_ms = NEVER_MS
    for path in state_dir.set_aside_files():
        try:
            _rewrite(path, ledger, expired_until_ms)
            began_ms = oldest_in(path)
            if began_ms <= expired_until_ms:
                reason = "all in it has expired"
            elif new and not _is_readable(path) and (was_held or _mentions(path, new)):
                reason = "it cannot be read, and may hold what is to be forgotten"
            else:
                oldest_ms = min(oldest_ms, began_ms)
                continue
            path.unlink()
        except OSError as error:
            raise DaemonError(f"cannot purge {path} ({error.strerror})") from None
        state_dir.warn(f"{path} is removed: {reason}.")
    return oldest_ms


def oldest_in(path: Path) -> int:
    """Return when a snapshot's oldest unpinned response began, or the time of a damaged file."""
    try:
        with open_snapshot(path) as snapshot:
            return min(map(Batch.oldest_unpinned_ms, snapshot.batches()), default=NEVER_MS)
    except SnapshotError:
        return path.stat().st_mtime_ns // 1_000_000


def _forget(state_dir: StateDir, name: str, is_recursive: bool) -> Forgotten:
    ledger, settings = Ledger(state_dir.read_ledger()), state_dir.read_settings()
    purged, audit_log = count_purged(state_dir, ledger), AuditLog(state_dir.audit_log)
    with state_dir.opened() as snapshot:

        def held() -> Iterable[Batch]:
            return _without_lapsed(snapshot, ledger, -1) if snapshot else ()

        outcome = record_forget(ledger, audit_log, held(), name, is_recursive, f"uid {os.getuid()}")
        new, was_held = ledger.forgettings[purged:], bool(outcome.namespaces)
        attempt_all(
            lambda: state_dir.write_ledger(ledger.forgettings),
            lambda: purge_set_aside(state_dir, ledger, new, was_held, -1),
            lambda: state_dir.save(held()) if snapshot else None,
        )
    if settings:
        state_dir.write_settings(settings._replace(purged_forgets=len(ledger.forgettings)))
    if settings and settings.has_fleet:
        state_dir.warnings.append(
            "the fleet keeps its copies until this folder's daemon starts. "
            "To erase them now, forget the name on a host that is running."
        )
    return outcome._replace(warnings=state_dir.warnings)


def _without_lapsed(snapshot: Snapshot, ledger: Ledger, expired_until_ms: int) -> Iterator[Batch]:
    for batch in snapshot.batches():
        is_expired = ~batch.has(IS_PINNED) & (batch.records["began_ms"] <= expired_until_ms)
        yield batch.only(~(is_expired | ledger.covers(batch, snapshot.is_dated)))


def _rewrite(path: Path, ledger: Ledger, expired_until_ms: int) -> None:
    """Rewrite the file if it can be read and holds anything that has lapsed."""

    def count(batches: Iterable[Batch]) -> int:
        return sum(len(batch.records) for batch in batches)

    try:
        with open_snapshot(path) as snapshot:
            kept = count(_without_lapsed(snapshot, ledger, expired_until_ms))
            if kept < count(snapshot.batches()):
                write_atomically(path, encode(_without_lapsed(snapshot, ledger, expired_until_ms)))
    except SnapshotError:
        pass


def _is_readable(path: Path) -> bool:
    try:
        with open_snapshot(path):
            return True
    except SnapshotError:
        return False


def _mentions(path: Path, forgettings: Sequence[Forgetting]) -> bool:
    """Return whether one of the names, or one below it, stands in the file as a JSON string."""
    if path.stat().st_size == 0:
        return False
    names = {stem_of(name) for forgetting in forgettings for name in forgetting.spellings()}
    starts = "|".join(re.escape(json.dumps(name)[:-1]) for name in names)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return bool(re.search(f'(?:{starts})["{NESTING}{SCOPE_MARK}]'.encode(), data))
