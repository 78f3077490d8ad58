"""A daemon's corpus, with the two rules for what it may hold: its ledger and its retention."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.batch import Batch
from ngramd.daemon.corpus.forgetting import now_ms
from ngramd.daemon.corpus.heads import IS_PINNED
from ngramd.daemon.corpus.layout import CorpusMemory
from ngramd.daemon.corpus.ledger import Ledger
from ngramd.daemon.corpus.reading import Found, Reader
from ngramd.daemon.corpus.state_dir import StateDir


class Store:
    def __init__(
        self, size_bytes: int, retention_s: int | None, state_dir: StateDir | None
    ) -> None:
        self.corpus = CorpusMemory(size_bytes)
        self.retention_s = retention_s
        self.audit_log = state_dir.audit_log if state_dir else None
        self.ledger = Ledger(state_dir.ledger if state_dir else None)
        self.ledger.read_on()

    def expired_until_ms(self) -> int:
        return now_ms() - 1000 * self.retention_s if self.retention_s else -1

    def has_expired(self, batch: Batch) -> NDArray[np.bool_]:
        return ~batch.has(IS_PINNED) & (batch.records["began_ms"] <= self.expired_until_ms())

    def has_lapsed(self, batch: Batch, is_dated: bool = True) -> NDArray[np.bool_]:
        return self.ledger.covers(batch, is_dated) | self.has_expired(batch)

    def held(self) -> Iterator[Found]:
        """Without what has lapsed and is yet to be erased."""
        for found in Reader(self.corpus).scan():
            is_held = (found.batch.records["length"] > 0) & ~self.has_lapsed(found.batch)
            if is_held.any():
                yield found.only(is_held)
