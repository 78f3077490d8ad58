"""Tell when the fleet's process may hold responses that have been forgotten or have expired.

Python and the log's client leave copies of all that they handle in freed memory, where nothing can
wipe them. So the process is replaced once a response that it has handled must be deleted.
"""

from typing import Final

from ngramd.daemon.corpus.store.batch import Batch
from ngramd.daemon.corpus.store.corpus import Store
from ngramd.daemon.corpus.store.layout import NEVER_MS

_NAMESPACES_MAX: Final = 100_000


class Residue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._oldest_ms: dict[str, int] = {}  # A lower bound on each namespace's start times.
        self._oldest_unpinned_ms = NEVER_MS
        self._checked_forgets = 0
        self._has_forgotten = False

    def note(self, batch: Batch) -> None:
        """Record that the process has handled these responses."""
        oldest_ms, ledger = int(batch.records["began_ms"].min(initial=NEVER_MS)), self._store.ledger
        for namespace in batch.namespaces:
            self._oldest_ms[namespace] = min(self._oldest_ms.get(namespace, NEVER_MS), oldest_ms)
        if oldest_ms < self._oldest_unpinned_ms:
            self._oldest_unpinned_ms = min(self._oldest_unpinned_ms, batch.oldest_unpinned_ms())
        if oldest_ms <= ledger.latest_ms and ledger.covers(batch).any():
            self._has_forgotten = True

    def has_forgotten(self) -> bool:
        """Return whether the ledger, as it was last read, covers a handled response."""
        ledger = self._store.ledger
        if self._checked_forgets < len(ledger.forgets):
            self._checked_forgets = len(ledger.forgets)
            self._has_forgotten |= any(
                oldest_ms <= ledger.forgotten_until_ms(namespace)
                for namespace, oldest_ms in self._oldest_ms.items()
            )
        return self._has_forgotten

    def is_stale(self) -> bool:
        """Return whether a handled response has expired, or there are too many names to track."""
        has_expired = self._oldest_unpinned_ms <= self._store.expired_until_ms()
        return has_expired or len(self._oldest_ms) > _NAMESPACES_MAX
