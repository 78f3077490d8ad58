"""Delete forgotten and expired responses from a running or a stopped daemon's state folder."""

import json
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ngramd.daemon.corpus.deletion.ledger import Forget, Ledger, record_forget
from ngramd.daemon.corpus.persistence.audit import AuditLog
from ngramd.daemon.corpus.persistence.snapshot import encode, open_snapshot, write_atomically
from ngramd.daemon.corpus.persistence.state_dir import StateDir, has_saved_state
from ngramd.daemon.corpus.store.batch import Batch, SnapshotError
from ngramd.daemon.corpus.store.layout import NEVER_MS
from ngramd.shm.errors import DaemonError
from ngramd.shm.namespaces import NESTING, SCOPE_MARK, Forgotten, stem_of


def forget_in_folder(folder: Path, name: str, is_recursive: bool) -> Forgotten:
    """Carry out a forget in the folder of a daemon that is stopped."""
    if not has_saved_state(folder):
        raise DaemonError(f"{str(folder)!a} is not a folder in which a daemon has saved a corpus")
    state_dir = StateDir(folder)
    try:
        return _forget(state_dir, name, is_recursive)
    finally:
        if os.geteuid() == 0:  # Or the daemon's own user could not read what root has written.
            owner, written = folder.stat(), [state_dir.ledger, state_dir.audit_log]
            written += folder.glob(f"{state_dir.snapshot.name}*")
            for path in filter(os.path.lexists, written):
                os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def count_purged(state_dir: StateDir, ledger: Ledger) -> int:
    """Return how many of the ledger's first forgets are known to be carried out in the folder."""
    settings = state_dir.read_settings()
    count = settings.purged_forgets if settings else 0
    return count if 0 <= count <= len(ledger.forgets) else 0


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
    new: Sequence[Forget],
    was_held: bool,
    expired_until_ms: int,
) -> int:
    """Drop forgotten and expired responses from set-aside files. Return the oldest time left.

    An unreadable file is removed if it is older than the retention, or has the name of a `new`
    forget. It is also removed if that name `was_held`, as its copy of the name may be damaged.
    """
    oldest_ms = NEVER_MS
    for path in state_dir.set_aside_files():
        try:
            is_readable = _try_rewrite(path, ledger, expired_until_ms)
            began_ms = oldest_in(path)
            if began_ms <= expired_until_ms:
                reason = "all in it has expired"
            elif new and not is_readable and (was_held or _mentions(path, new)):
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
            return _kept(snapshot.batches(), ledger, -1) if snapshot else ()

        outcome = record_forget(ledger, audit_log, held(), name, is_recursive, f"uid {os.getuid()}")
        new, was_held = ledger.forgets[purged:], bool(outcome.namespaces)
        attempt_all(
            lambda: state_dir.write_ledger(ledger.forgets),
            lambda: purge_set_aside(state_dir, ledger, new, was_held, -1),
            lambda: state_dir.save(held()) if snapshot else None,
        )
    if settings:
        state_dir.write_settings(settings._replace(purged_forgets=len(ledger.forgets)))
    if settings and settings.has_fleet:
        state_dir.warnings.append(
            "the fleet keeps its copies until this folder's daemon starts. "
            "To erase them now, forget the name on a host that is running."
        )
    return outcome._replace(warnings=state_dir.warnings)


def _kept(batches: Iterable[Batch], ledger: Ledger, expired_until_ms: int) -> Iterator[Batch]:
    for batch in batches:
        yield batch.only(~(batch.has_expired(expired_until_ms) | ledger.covers(batch)))


def _try_rewrite(path: Path, ledger: Ledger, expired_until_ms: int) -> bool:
    """Rewrite a snapshot if it holds anything to delete. Return False if it cannot be read."""

    def count(batches: Iterable[Batch]) -> int:
        return sum(len(batch.records) for batch in batches)

    try:
        with open_snapshot(path) as snapshot:
            kept = count(_kept(snapshot.batches(), ledger, expired_until_ms))
            if kept < count(snapshot.batches()):
                write_atomically(path, encode(_kept(snapshot.batches(), ledger, expired_until_ms)))
    except SnapshotError:
        return False
    return True


def _mentions(path: Path, forgets: Sequence[Forget]) -> bool:
    """Return whether one of the names, or one below it, occurs in the file as a JSON string."""
    if path.stat().st_size == 0:
        return False
    names = {stem_of(name) for forget in forgets for name in forget.spellings()}
    starts = "|".join(re.escape(json.dumps(name)[:-1]) for name in names)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return bool(re.search(f'(?:{starts})["{NESTING}{SCOPE_MARK}]'.encode(), data))
