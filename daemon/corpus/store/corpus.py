"""A daemon's corpus, with the two rules for what it may hold: its ledger and its retention."""

from collections.abc import Iterator
from typing import Final

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.deletion.ledger import Ledger
from ngramd.daemon.corpus.persistence.audit import AuditLog
from ngramd.daemon.corpus.persistence.state_dir import StateDir
from ngramd.daemon.corpus.store.batch import Batch, now_ms
from ngramd.daemon.corpus.store.editing import Editor, Stored
from ngramd.daemon.corpus.store.headers import FINISHED, IS_PINNED
from ngramd.daemon.corpus.store.layout import CorpusMemory
from ngramd.daemon.corpus.store.reading import Found, Reader

# What has expired is deleted a hundred times in the retention, but within these bounds.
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

    def expired_until_ms(self) -> int:
        return now_ms() - 1000 * self.retention_s if self.retention_s else -1

    def has_expired(self, batch: Batch) -> NDArray[np.bool_]:
        return ~batch.has(IS_PINNED) & (batch.records["began_ms"] <= self.expired_until_ms())

    def has_lapsed(self, batch: Batch, is_dated: bool = True) -> NDArray[np.bool_]:
        return self.ledger.covers(batch, is_dated) | self.has_expired(batch)

    def held(self) -> Iterator[Found]:
        """Yield the corpus's responses, without those that have lapsed and are yet to be erased."""
        for found in Reader(self.corpus).scan():
            self.ledger.read_on()
            is_held = (found.batch.records["length"] > 0) & ~self.has_lapsed(found.batch)
            if is_held.any():
                yield found.only(is_held)

    def lacks(self, editor: Editor, batch: Batch) -> NDArray[np.bool_]:
        """Return which of these whole responses `add` may have something to store of."""
        copies, _, is_sound = self._find_copies(editor, batch)
        is_to_be_pinned = batch.has(IS_PINNED) & ~copies.has(IS_PINNED)
        return ~is_sound | ~copies.has(FINISHED) | is_to_be_pinned

    def add(self, editor: Editor, batch: Batch, takes_later: bool = False) -> Stored:
        """Store responses that have not lapsed. The caller holds the ledger `unchanging`.

        A copy that the corpus has already stays, unless it has lapsed or is to be pinned. With
        `takes_later` it also gives way to a finished one that began later: two hosts may import the
        same log, and a forget must then cover it on both or on neither.
        """
        records, (copies, is_there, is_sound) = batch.records, self._find_copies(editor, batch)
        is_later = batch.has(FINISHED) & (records["began_ms"] > copies.records["began_ms"])
        is_better = (batch.has(IS_PINNED) & ~copies.has(IS_PINNED)) | (is_later & takes_later)
        is_merged = is_sound & is_better
        records["marks"] |= np.where(is_merged, copies.records["marks"] & IS_PINNED, 0)
        records["began_ms"] = np.maximum(
            records["began_ms"], np.where(is_merged, copies.records["began_ms"], 0)
        )
        if (is_replaced := is_merged | (is_there & ~is_sound)).any():
            with editor.turn():  # They are found again, since the sweep may have moved them.
                heads = editor.find(batch.only(is_replaced))["head"]
                editor.erase(heads[heads != 0])
        return editor.store(batch)

    def _find_copies(
        self, editor: Editor, batch: Batch
    ) -> tuple[Batch, NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the stored copies' times and marks, which exist, and which have not lapsed."""
        found, copies = editor.find(batch), batch._replace(records=batch.records.copy())
        copies.records["began_ms"], copies.records["marks"] = found["began_ms"], found["marks"]
        is_there = found["head"] != 0
        return copies, is_there, is_there & ~self.has_lapsed(copies)
