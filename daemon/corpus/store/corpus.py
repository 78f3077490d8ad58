"""A daemon's corpus, with the two rules that limit what it may hold: the ledger and retention."""

import functools
from collections.abc import Iterator
from typing import Final

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.deletion.ledger import Ledger
from ngramd.daemon.corpus.persistence.audit import AuditLog
from ngramd.daemon.corpus.persistence.state_dir import StateDir
from ngramd.daemon.corpus.store.batch import UNDATED, Batch, now_ms
from ngramd.daemon.corpus.store.editing import Editor, Stored
from ngramd.daemon.corpus.store.headers import FINISHED, IS_PINNED
from ngramd.daemon.corpus.store.layout import CorpusMemory
from ngramd.daemon.corpus.store.reading import Found, Reader
from ngramd.shm.namespaces import NamespaceInfo

# Expiry runs a hundred times per retention period, but at intervals within these bounds.
_EXPIRY_INTERVALS_S: Final = (0.5, 60.0)


class Store:
    def __init__(
        self, size_bytes: int, retention_s: int | None, state_dir: StateDir | None
    ) -> None:
        self.corpus = CorpusMemory(size_bytes, has_retention=retention_s is not None)
        self.retention_s = retention_s
        lowest_s, highest_s = _EXPIRY_INTERVALS_S
        self.expiry_interval_s = min(max((retention_s or 0) / 100, lowest_s), highest_s)
        self.audit_log = AuditLog(state_dir.audit_log if state_dir else None)
        self.ledger = Ledger(state_dir.read_ledger() if state_dir else ())

    @functools.cached_property
    def editor(self) -> Editor:
        """The editor is made on first use, because the store is made before code is compiled."""
        return Editor(self.corpus)

    def expired_until_ms(self) -> int:
        """Return the latest start time that has expired, or -1 if there is no retention."""
        return now_ms() - 1000 * self.retention_s if self.retention_s else -1

    def has_expired(self, batch: Batch) -> NDArray[np.bool_]:
        return batch.has_expired(self.expired_until_ms())

    def must_delete(self, batch: Batch) -> NDArray[np.bool_]:
        """Return which responses are forgotten or have expired."""
        return self.ledger.covers(batch) | self.has_expired(batch)

    def held(self) -> Iterator[Found]:
        """Yield the corpus's responses, except those that are waiting to be erased."""
        for found in Reader(self.corpus).scan():
            self.ledger.refresh()
            is_held = (found.batch.records["length"] > 0) & ~self.must_delete(found.batch)
            if is_held.any():
                yield found.only(is_held)

    def lacks(self, batch: Batch) -> NDArray[np.bool_]:
        """Return which of these whole responses `add` might store, extend or pin."""
        copies, _, is_valid = self._find_copies(batch)
        is_to_be_pinned = batch.has(IS_PINNED) & ~copies.has(IS_PINNED)
        return ~is_valid | ~copies.has(FINISHED) | is_to_be_pinned

    def add(self, batch: Batch, takes_later: bool = False, is_journaled: bool = False) -> Stored:
        """Store responses that the caller has checked under the ledger's `read_lock`.

        An existing copy stays, unless it must be deleted or the new one is pinned. With
        `takes_later` it is also replaced by a finished one that began later: two hosts may import
        the same log, and a forget must then cover it on both or on neither.
        """
        batch = batch.without(UNDATED)
        records, (copies, is_there, is_valid) = batch.records, self._find_copies(batch)
        is_later = batch.has(FINISHED) & (records["began_ms"] > copies.records["began_ms"])
        is_better = (batch.has(IS_PINNED) & ~copies.has(IS_PINNED)) | (is_later & takes_later)
        is_merged = is_valid & is_better
        records["marks"] |= np.where(is_merged, copies.records["marks"] & IS_PINNED, 0)
        records["began_ms"] = np.maximum(
            records["began_ms"], np.where(is_merged, copies.records["began_ms"], 0)
        )
        if (is_replaced := is_merged | (is_there & ~is_valid)).any():
            with self.editor.locked():  # Look them up again, since the sweep may have moved them.
                positions = self.editor.find(batch.only(is_replaced))["header_position"]
                self.editor.erase(positions[positions != 0])
        return self.editor.store(batch, is_journaled)

    def _find_copies(self, batch: Batch) -> tuple[Batch, NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the stored copies' times and marks, which copies exist, and which may stay."""
        found, copies = self.editor.find(batch), batch._replace(records=batch.records.copy())
        copies.records["began_ms"], copies.records["marks"] = found["began_ms"], found["marks"]
        is_there = found["header_position"] != 0
        return copies, is_there, is_there & ~self.must_delete(copies)


def list_namespaces(store: Store) -> list[NamespaceInfo]:
    """Sum up what the corpus holds of each namespace."""
    totals: dict[str, list[int]] = {}  # Each row has three sums, and then three maxima.
    listed_ms = now_ms()
    for batch, origins in store.held():
        records, rows = batch.records, np.zeros((len(batch.namespaces), 6), np.int64)
        summed = np.ones(len(records), np.int64), records["length"], origins["blocks"]
        np.add.at(rows[:, :3], records["namespace"], np.stack(summed, axis=1))
        greatest = listed_ms - records["began_ms"], origins["evicted"], batch.has(IS_PINNED)
        np.maximum.at(rows[:, 3:], records["namespace"], np.stack(greatest, axis=1))
        for name, row in zip(batch.namespaces, rows.tolist(), strict=True):
            pairs = list(zip(totals.get(name, [0] * 6), row, strict=True))
            totals[name] = [*map(sum, pairs[:3]), *map(max, pairs[3:])]
    bytes_of = store.corpus.bytes_of
    return [
        NamespaceInfo(
            name, responses, tokens, bytes_of(blocks), age_ms // 1000, evicted, bool(is_pinned)
        )
        for name, (responses, tokens, blocks, age_ms, evicted, is_pinned) in sorted(totals.items())
    ]
