"""Load the snapshot at a start, unless changed settings would drop some of it."""

from typing import Final, NamedTuple

from ngramd.daemon.corpus.deletion.folder import oldest_in
from ngramd.daemon.corpus.persistence.state_dir import StateDir
from ngramd.daemon.corpus.store.batch import UNDATED, Batch, now_ms
from ngramd.daemon.corpus.store.corpus import Store
from ngramd.daemon.corpus.store.layout import NEVER_MS
from ngramd.daemon.corpus.store.shares import PINNED_PERCENT_MAX
from ngramd.shm.errors import DaemonError

# In a folder with no record of its settings, losses within these limits do not count as a change.
_SAVING_MS_MAX: Final = 60_000  # A response may expire while the snapshot is being written.
_REPACKED_PERCENT_MAX: Final = 10  # A full corpus may not quite fit again.
_TIME_UNITS: Final = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_SIZE_UNITS: Final = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "": 1}


class Loaded(NamedTuple):
    responses: int = 0
    tokens: int = 0
    oldest_ms: int = NEVER_MS  # When the file's oldest unpinned response began, loaded or not.
    has_forgotten: bool = False  # The file holds a response that the ledger covers.


def load_snapshot(store: Store, state_dir: StateDir, discards_excess: bool) -> Loaded:
    """Put the snapshot into the corpus, or raise `DaemonError` and leave the folder as it is."""
    responses, tokens, oldest_ms, has_forgotten = 0, 0, NEVER_MS, False
    with state_dir.opened() as snapshot:
        excess = _Excess(store, state_dir)
        for batch in snapshot.batches() if snapshot else ():
            oldest_ms = min(oldest_ms, batch.oldest_unpinned_ms())
            is_forgotten = store.ledger.covers(batch)
            is_expired = store.has_expired(batch) & ~is_forgotten
            has_forgotten |= bool(is_forgotten.any())
            excess.note_expired(batch.only(is_expired))
            stored = store.add(batch.only(~(is_forgotten | is_expired)))
            responses, tokens = responses + stored.responses, tokens + stored.tokens
            if stored.unpinned:
                raise DaemonError(
                    f"the snapshot's pins need more than {PINNED_PERCENT_MAX}% of the corpus: "
                    "raise --corpus-size, or use `ngramd corpus forget --state-dir`"
                )
    if store.corpus.is_used:
        store.editor.free_margin()
    if not discards_excess and (losses := excess.describe(responses)):
        raise DaemonError(
            f"{', and '.join(losses)}. To drop them for good, start with --discard-excess"
        )
    return Loaded(responses, tokens, oldest_ms, has_forgotten)


class _Excess:
    """Count the responses that the new settings drop and the former ones would have kept."""

    def __init__(self, store: Store, state_dir: StateDir) -> None:
        self._store, self._state_dir, self._former = store, state_dir, state_dir.read_settings()
        self._expired = self._cut_short = 0
        # Only the new retention expires a response that began in (`_after_ms`, `_until_ms`].
        started_ms, retention_ms = now_ms(), 1000 * (store.retention_s or 0)
        self._after_ms, self._until_ms = -1, started_ms - retention_ms if retention_ms else -1
        if self._former and self._former.retention_s:
            self._after_ms = started_ms - 1000 * self._former.retention_s

    def note_expired(self, expired: Batch) -> None:
        began_ms, retention_s = expired.records["began_ms"], self._store.retention_s
        is_cut_short = (self._after_ms < began_ms) & (began_ms <= self._until_ms)
        if self._former is None and retention_s:
            # A save leaves out what has expired. So a response that was past this retention at the
            # save shows that the former one was longer. An undated one may have been so too.
            saved_ms = self._state_dir.snapshot.stat().st_mtime_ns // 1_000_000
            was_expired = began_ms <= saved_ms - _SAVING_MS_MAX - 1000 * retention_s
            is_cut_short &= was_expired | expired.has(UNDATED)
        self._expired += len(began_ms)
        self._cut_short += int(is_cut_short.sum())

    def describe(self, loaded: int) -> list[str]:
        """Return a clause for each loss, once `loaded` responses have been stored."""
        store, former, losses = self._store, self._former, []
        retention = f"--retention {_spell(store.retention_s, _TIME_UNITS)}"
        size_bytes, evicted = len(store.corpus.memory), store.corpus.control.evicted
        size = f"--corpus-size {_spell(size_bytes, _SIZE_UNITS)}"
        if former:
            retention += f", which was {_spell(former.retention_s, _TIME_UNITS)},"
            size += f", which was {_spell(former.corpus_bytes, _SIZE_UNITS)},"
            is_too_small = evicted > 0 and size_bytes < former.corpus_bytes
        else:
            is_too_small = evicted * 100 > loaded * _REPACKED_PERCENT_MAX
        stored = f"of the {loaded + self._expired} stored responses"
        if self._cut_short:
            dropped = self._cut_short if former else self._expired
            losses.append(f"{retention} would drop {dropped} {stored}")
        if is_too_small:
            losses.append(f"{size} would drop {evicted} {stored}")
        for path in self._state_dir.set_aside_files() if self._after_ms < self._until_ms else ():
            if former and self._after_ms < oldest_in(path) <= self._until_ms:
                losses.append(f"{retention} would drop responses of {path.name}")
        return losses


def _spell(value: int | None, units: dict[str, int]) -> str:
    """Format the value as its flag takes it, in the largest unit that divides it."""
    if not value:
        return "not set"
    return next(f"{value // size}{unit}" for unit, size in units.items() if value % size == 0)
