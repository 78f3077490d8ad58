"""Load the snapshot at a start, unless changed settings would drop some of it."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.deletion.folder import oldest_in
from ngramd.daemon.corpus.persistence.snapshot import Snapshot
from ngramd.daemon.corpus.persistence.state_dir import StateDir
from ngramd.daemon.corpus.store.batch import now_ms
from ngramd.daemon.corpus.store.corpus import Store
from ngramd.daemon.corpus.store.editing import Editor
from ngramd.daemon.corpus.store.layout import NEVER_MS
from ngramd.daemon.corpus.store.shares import PINNED_PERCENT_MAX
from ngramd.shm.errors import DaemonError

# For a folder that has no record of its settings, these tell a change from none.
_SAVING_MS_MAX: Final = 60_000  # A response may expire while the snapshot is being written.
_REPACKED_PERCENT_MAX: Final = 10  # A full corpus may not quite fit again.
_TIME_UNITS: Final = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_SIZE_UNITS: Final = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "": 1}


class Loaded(NamedTuple):
    responses: int = 0
    tokens: int = 0
    oldest_ms: int = NEVER_MS  # Of the file's unpinned responses, lapsed ones too.
    has_forgotten: bool = False


def load_snapshot(store: Store, state_dir: StateDir, discards_excess: bool) -> Loaded:
    """Put the snapshot into the corpus, or raise `DaemonError` and leave the folder as it is."""
    editor, responses, tokens, oldest_ms, has_forgotten = (
        Editor(store.corpus),
        0,
        0,
        NEVER_MS,
        False,
    )
    with state_dir.opened() as snapshot:
        excess = _Excess(store, state_dir, snapshot)
        for batch in snapshot.batches() if snapshot else ():
            oldest_ms = min(oldest_ms, batch.oldest_unpinned_ms())
            is_forgotten = store.ledger.covers(batch, bool(snapshot and snapshot.is_dated))
            is_expired = store.has_expired(batch) & ~is_forgotten
            has_forgotten |= bool(is_forgotten.any())
            excess.note_expired(batch.records["began_ms"][is_expired])
            stored = store.add(editor, batch.only(~(is_forgotten | is_expired)))
            responses, tokens = responses + stored.responses, tokens + stored.tokens
            if stored.unpinned:
                raise DaemonError(
                    f"the snapshot's pins need more than {PINNED_PERCENT_MAX}% of the corpus: "
                    "raise --corpus-size, or use `ngramd corpus forget --state-dir`"
                )
    if store.corpus.is_used:
        editor.free_margin()
    if not discards_excess and (losses := excess.describe(responses)):
        raise DaemonError(
            f"{', and '.join(losses)}. To drop them for good, start with --discard-excess"
        )
    return Loaded(responses, tokens, oldest_ms, has_forgotten)


class _Excess:
    """Counts what this start's settings drop that those of the folder's last daemon would keep."""

    def __init__(self, store: Store, state_dir: StateDir, snapshot: Snapshot | None) -> None:
        self._store, self._state_dir, self._former = store, state_dir, state_dir.read_settings()
        self._expired = self._cut_short = 0
        # A response that began after the first time, and by the second, is dropped by the change.
        started_ms, retention_ms = now_ms(), 1000 * (store.retention_s or 0)
        self._after_ms, self._until_ms = -1, started_ms - retention_ms if retention_ms else -1
        if self._former and self._former.retention_s:
            self._after_ms = started_ms - 1000 * self._former.retention_s
        elif self._former is None and (snapshot is None or snapshot.is_dated):
            # A save leaves out what has expired, so this retention did not write one with these.
            saved_ms = state_dir.snapshot.stat().st_mtime_ns // 1_000_000 if snapshot else 0
            self._until_ms = min(self._until_ms, saved_ms - _SAVING_MS_MAX - retention_ms)

    def note_expired(self, began_ms: NDArray[np.int64]) -> None:
        self._expired += len(began_ms)
        self._cut_short += int(((self._after_ms < began_ms) & (began_ms <= self._until_ms)).sum())

    def describe(self, loaded: int) -> list[str]:
        """Return a clause for each loss, once `loaded` responses have been stored."""
        store, former, losses = self._store, self._former, []
        retention = f"--retention {_spell(store.retention_s, _TIME_UNITS)}"
        size_bytes, evicted = len(store.corpus.memory), store.corpus.header.evicted
        size = f"--corpus-size {_spell(size_bytes, _SIZE_UNITS)}"
        if former:
            retention += f", which was {_spell(former.retention_s, _TIME_UNITS)},"
            size += f", which was {_spell(former.corpus_bytes, _SIZE_UNITS)},"
            is_too_small = evicted > 0 and size_bytes < former.corpus_bytes
        else:
            is_too_small = evicted * 100 > loaded * _REPACKED_PERCENT_MAX
        stored = f"of the {loaded + self._expired} stored responses"
        if self._cut_short:
            losses.append(
                f"{retention} would drop {self._cut_short if former else self._expired} {stored}"
            )
        if is_too_small:
            losses.append(f"{size} would drop {evicted} {stored}")
        for path in self._state_dir.set_aside_files() if self._after_ms < self._until_ms else ():
            if former and self._after_ms < oldest_in(path) <= self._until_ms:
                losses.append(f"{retention} would drop responses of {path.name}")
        return losses


def _spell(value: int | None, units: dict[str, int]) -> str:
    """Write the value as its flag takes it, in the largest unit that divides it."""
    if not value:
        return "not set"
    return next(f"{value // size}{unit}" for unit, size in units.items() if value % size == 0)
