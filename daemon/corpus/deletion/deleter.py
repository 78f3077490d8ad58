"""Track which copies of forgotten or expired responses are left, and delete them.

A forget begins as a line in the ledger. It is then retried, at the next start if need be, until:

1. The ledger's file has the line.
2. The corpus, the lanes and the workers have none of the responses (`memory.py`).
3. The snapshot and the set-aside ones have none (`folder.py`).
4. The fleet's log has the forget and none of the responses, nor has the fleet's process. That
   process does this by itself, and reports its progress.

The command succeeds only once all four are true.
"""

import contextlib
import ctypes
import itertools
import mmap
import time
from collections.abc import Iterable, Iterator
from typing import Final

from ngramd.daemon.corpus.deletion.folder import attempt_all, count_purged, purge_set_aside
from ngramd.daemon.corpus.deletion.ledger import record_forget
from ngramd.daemon.corpus.deletion.memory import add_tombstones, erase_forgotten
from ngramd.daemon.corpus.persistence.state_dir import Settings, StateDir
from ngramd.daemon.corpus.store.batch import Batch, now_ms
from ngramd.daemon.corpus.store.corpus import Store
from ngramd.daemon.corpus.store.layout import NEVER_MS
from ngramd.shm.errors import DaemonError
from ngramd.shm.namespaces import Forgotten
from ngramd.shm.native.structs import Struct, struct
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import read_text

_FLEET_TIMEOUT_S: Final = 120.0
_OUTAGE_TIMEOUT_S: Final = 3.0  # This applies while the fleet's process reports a problem.
_POLL_S: Final = 0.002


@struct
class _Progress(Struct):
    """Jobs record their progress here, one job at a time, and the supervisor reads it."""

    erased_forgets: int  # How many of the ledger's first forgets have been applied to memory.
    purged_forgets: int  # How many have been applied to the state folder.
    was_held: bool  # The corpus held a response of a forget that is not purged yet.
    has_forgotten_snapshot: bool  # A restored backup may hold what was purged long ago.
    ledger_version: int  # The ledger file's version when it was last seen to be complete.
    saved_oldest_ms: int  # When the snapshot's oldest unpinned response began.
    set_aside_oldest_ms: int  # The same for the set-aside snapshots.


class Deleter:
    """The supervisor asks what work is due. Its jobs do the work, which may raise `DaemonError`."""

    def __init__(
        self, store: Store, state_dir: StateDir | None, segment: Segment, has_fleet: bool
    ) -> None:
        self._store, self._ledger, self._state_dir = store, store.ledger, state_dir
        self._segment, self._has_fleet = segment, has_fleet
        self._done = done = _Progress.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Progress)))
        done.saved_oldest_ms = done.set_aside_oldest_ms = NEVER_MS
        if state_dir:
            done.purged_forgets = count_purged(state_dir, self._ledger)
            done.ledger_version = state_dir.ledger_version()

    def needs_erasing(self) -> bool:
        """Return whether memory may hold something that is forgotten."""
        self._ledger.refresh()
        return self._done.erased_forgets < len(self._ledger.forgets)

    def needs_purge(self) -> bool:
        """Return whether a forget is unfinished in memory or in the state folder."""
        if self.needs_erasing():
            return True
        return self._state_dir is not None and (
            self._done.purged_forgets < len(self._ledger.forgets)
            or self._done.has_forgotten_snapshot
            or self._done.ledger_version != self._state_dir.ledger_version()
        )

    def has_expired_files(self) -> bool:
        """Return whether the state folder holds a response that has expired."""
        oldest_ms = min(self._done.saved_oldest_ms, self._done.set_aside_oldest_ms)
        return oldest_ms <= self._store.expired_until_ms()

    def needs_deletion(self) -> bool:
        return self.needs_purge() or self.has_expired_files()

    def forget(self, name: str, is_recursive: bool, by: object) -> Forgotten:
        """Record a forget, and return once every copy is gone."""
        held, audit_log = (found.batch for found in self._store.held()), self._store.audit_log
        outcome = record_forget(self._ledger, audit_log, held, name, is_recursive, by)
        count = len(self._ledger.forgets)
        try:
            attempt_all(self.purge, lambda: self._await_fleet(count))
        except DaemonError as error:
            raise DaemonError(f"{name!r} is not all erased: {error}. {self._outlook()}") from None
        return outcome._replace(warnings=self._state_dir.warnings if self._state_dir else [])

    def purge(self) -> None:
        """Apply the ledger's forgets to memory and to the state folder."""
        if self._state_dir:
            with contextlib.suppress(DaemonError):  # `save` tries again, and reports it.
                self._write_ledger(self._state_dir)
        figures = self._segment.control.corpus
        try:
            attempt_all(self._erase, self.save)
        except DaemonError:
            figures.is_deletion_stuck = True
            raise
        figures.is_deletion_stuck = False

    def save(self) -> None:
        """Update every file of the state folder, leaving out what is forgotten or has expired."""
        if (state_dir := self._state_dir) is None:
            return
        self._store.audit_log.flush()
        self._ledger.refresh()
        count = len(self._ledger.forgets)
        attempt_all(
            lambda: self._write_ledger(state_dir),
            lambda: self._purge_set_aside(state_dir),
            lambda: self.save_snapshot(state_dir),
        )
        self._note_purged(state_dir, count)
        # `needs_deletion` may never be false: under steady traffic, more expires during each save.
        self._segment.control.corpus.is_deletion_stuck &= self.needs_erasing()

    def save_snapshot(self, state_dir: StateDir, more: Iterable[Batch] = ()) -> None:
        """Write the corpus as the snapshot, and `more` responses after it."""
        began_ms, oldest_ms = now_ms(), NEVER_MS

        def batches() -> Iterator[Batch]:
            nonlocal oldest_ms
            for batch in itertools.chain((found.batch for found in self._store.held()), more):
                oldest_ms = min(oldest_ms, batch.oldest_unpinned_ms())
                yield batch

        state_dir.remove_partial_files()
        state_dir.save(batches())
        self._done.saved_oldest_ms, self._done.has_forgotten_snapshot = oldest_ms, False
        figures = self._segment.control.corpus
        figures.saved_unix_ms = began_ms
        figures.is_deletion_stuck &= self.needs_deletion()  # An import's save deletes too.

    def finish_start(self, state_dir: StateDir, saved_oldest_ms: int, has_forgotten: bool) -> None:
        """Finish the last daemon's deletions, given what the newly loaded snapshot holds."""
        done, count = self._done, len(self._ledger.forgets)
        add_tombstones(self._store.editor, self._ledger.forgets)
        done.erased_forgets, done.saved_oldest_ms = count, saved_oldest_ms
        done.was_held = has_forgotten and done.purged_forgets < count
        done.set_aside_oldest_ms = -1 if state_dir.set_aside_files() else NEVER_MS  # Unread yet.
        done.has_forgotten_snapshot = has_forgotten
        # Record the new settings first. If that fails, the steps below try again.
        with contextlib.suppress(DaemonError):
            self._note_purged(state_dir, done.purged_forgets)
        if has_forgotten or saved_oldest_ms <= self._store.expired_until_ms():
            self.save()
        else:
            self._purge_set_aside(state_dir)
            self._note_purged(state_dir, count)

    def _erase(self) -> None:
        if self.needs_erasing():
            count, done = len(self._ledger.forgets), self._done
            new = self._ledger.forgets[done.erased_forgets :]
            done.was_held |= erase_forgotten(self._store, self._segment, new) > 0
            done.erased_forgets = count

    def _write_ledger(self, state_dir: StateDir) -> None:
        state_dir.write_ledger(self._ledger.forgets)
        self._done.ledger_version = state_dir.ledger_version()

    def _purge_set_aside(self, state_dir: StateDir) -> None:
        done, expired_until_ms = self._done, self._store.expired_until_ms()
        new = self._ledger.forgets[done.purged_forgets :]
        if new or done.set_aside_oldest_ms <= expired_until_ms:
            done.set_aside_oldest_ms = purge_set_aside(
                state_dir, self._ledger, new, done.was_held, expired_until_ms
            )

    def _note_purged(self, state_dir: StateDir, count: int) -> None:
        done, store = self._done, self._store
        done.was_held &= count == done.purged_forgets
        done.purged_forgets = count
        size_bytes = len(store.corpus.memory)
        state_dir.write_settings(Settings(size_bytes, store.retention_s, self._has_fleet, count))

    def _await_fleet(self, count: int) -> None:
        """Return once the fleet's process has carried out the ledger's first `count` forgets."""
        fleet, began_s = self._segment.control.fleet, time.monotonic()
        healthy_s = began_s
        while self._has_fleet and fleet.shared_forgets < count:
            problem, now_s = read_text(fleet.problem), time.monotonic()
            healthy_s = healthy_s if problem else now_s
            if now_s - healthy_s > _OUTAGE_TIMEOUT_S or now_s - began_s > _FLEET_TIMEOUT_S:
                cause = problem or "it is slow"
                raise DaemonError(f"the fleet's log has not taken this yet ({cause})")
            time.sleep(_POLL_S)

    def _outlook(self) -> str:
        """Tell the user what will become of a forget that is unfinished."""
        state_dir, said = self._state_dir, ""
        if not self.needs_erasing():
            said = "This daemon no longer drafts from it. "
        with contextlib.suppress(DaemonError):
            if state_dir and self._ledger.forgets[-1] in state_dir.read_ledger():
                return f"{said}The daemon keeps trying, after a restart too."
        return f"{said}The daemon keeps trying, but if it stops first, forget the name again."
