"""Sum up what the corpus holds of each namespace."""

import numpy as np

from ngramd.daemon.corpus.store.batch import now_ms
from ngramd.daemon.corpus.store.corpus import Store
from ngramd.daemon.corpus.store.headers import IS_PINNED
from ngramd.shm.namespaces import Holding


def list_namespaces(store: Store) -> list[Holding]:
    totals: dict[str, list[int]] = {}  # Three sums, and then three maxima.
    listed_ms = now_ms()
    for batch, places in store.held():
        records, rows = batch.records, np.zeros((len(batch.namespaces), 6), np.int64)
        summed = np.ones(len(records), np.int64), records["length"], places["blocks"]
        np.add.at(rows[:, :3], records["namespace"], np.stack(summed, axis=1))
        greatest = listed_ms - records["began_ms"], places["evicted"], batch.has(IS_PINNED)
        np.maximum.at(rows[:, 3:], records["namespace"], np.stack(greatest, axis=1))
        for name, row in zip(batch.namespaces, rows.tolist(), strict=True):
            pairs = list(zip(totals.get(name, [0] * 6), row, strict=True))
            totals[name] = [*map(sum, pairs[:3]), *map(max, pairs[3:])]
    bytes_of = store.corpus.bytes_of
    return [
        Holding(name, responses, tokens, bytes_of(blocks), age_ms // 1000, evicted, bool(is_pinned))
        for name, (responses, tokens, blocks, age_ms, evicted, is_pinned) in sorted(totals.items())
    ]
