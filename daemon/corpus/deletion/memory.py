"""Erase what is forgotten or has expired from the corpus, the lanes and the workers."""

import time
from collections.abc import Sequence
from typing import Final

import numpy as np

from ngramd.daemon.corpus.deletion.ledger import Forget
from ngramd.daemon.corpus.store.corpus import Store
from ngramd.daemon.corpus.store.editing import Editor
from ngramd.daemon.corpus.store.reading import Reader
from ngramd.shm.admin.counters import free_counters
from ngramd.shm.errors import DaemonError
from ngramd.shm.segment.mapping import Segment

_WORKERS_TIMEOUT_S: Final = 20.0  # A frozen worker is replaced before then.
_POLL_S: Final = 0.002
_READING_S: Final = 0.05  # Clients get this long to read the drafts that are about to be wiped.
_EXPIRING_S: Final = 0.05  # Expiry takes at most this much of each supervisor tick.
_BLOCKS_AT_ONCE: Final = 128  # This takes about 1 ms, during which no other process can sweep.


def add_tombstones(editor: Editor, forgets: Sequence[Forget]) -> None:
    """Keep the workers from storing any more of the responses that these forgets cover."""
    for forget in forgets:
        for name in forget.spellings():
            editor.add_tombstone(name, forget.is_recursive, forget.until_ms)


def erase_forgotten(store: Store, segment: Segment, new: Sequence[Forget]) -> int:
    """Erase all that the ledger covers, and return how many responses that was.

    It reads the whole corpus, so that drafts afterwards are as if those had never been stored.
    """
    corpus, editor, erased = store.corpus, store.editor, 0
    add_tombstones(editor, new)
    _wipe_workers(segment)  # From here on, no worker stores any of it.
    free_counters(segment.control.namespaces, lambda name: any(one.covers(name) for one in new))
    if corpus.is_used:
        with editor.locked():
            for batch, origins in Reader(corpus).scan():
                is_forgotten = store.ledger.covers(batch)
                editor.erase(origins["header_position"][is_forgotten])
                erased += int(is_forgotten.sum())
            editor.wipe_leftovers()
    is_scrubbed = not (corpus.is_used and editor.scrub_table())
    time.sleep(_READING_S)
    _wipe_workers(segment)
    if not is_scrubbed:  # A worker may have written back a bucket that it had read earlier.
        editor.scrub_table()
    return erased


class Expiry:
    """Erase expired responses a few at a time, so that no command has to wait for it."""

    def __init__(self, store: Store, segment: Segment) -> None:
        self._store, self._segment = store, segment
        self._pending = np.empty(0, np.int64)  # The ring indexes that this pass is yet to visit.
        self._next_pass_s = 0.0
        self._has_deferred = False  # Blocks may have been skipped because a job was scanning.

    def advance(self, is_being_read: bool) -> None:
        """Work for part of a tick. `is_being_read` says that a job may be scanning the ring."""
        corpus, now_s = self._store.corpus, time.monotonic()
        # Erase up to the last cutoff, which writers have had a tick to see, and publish the next.
        until_ms = corpus.control.expired_until_ms
        corpus.control.expired_until_ms = self._store.expired_until_ms()
        is_due = now_s >= self._next_pass_s or (self._has_deferred and not is_being_read)
        if is_due and corpus.is_used and not len(self._pending):
            self._next_pass_s, self._has_deferred = now_s + self._store.expiry_interval_s, False
            self._pending = np.flatnonzero(corpus.ages <= until_ms)
        while len(self._pending) and time.monotonic() < now_s + _EXPIRING_S:
            indices = self._pending[:_BLOCKS_AT_ONCE]
            if not self._store.editor.expire(indices, until_ms, is_being_read):
                return
            self._pending = self._pending[_BLOCKS_AT_ONCE:]
            self._has_deferred |= is_being_read
            if not len(self._pending):
                _ask_for_wipes(self._segment, time.monotonic_ns())


def _ask_for_wipes(segment: Segment, since_ns: int) -> bool:
    """Ask each worker to wipe its lanes and scratch memory. Return whether all have by now.

    A request is a timestamp and not a count, because the supervisor and a job may both make one.
    """
    is_done = True
    for number, worker_slot in enumerate(segment.control.workers[: segment.workers]):
        if worker_slot.counters.wipes_done < since_ns:
            worker_slot.wipes_asked = max(worker_slot.wipes_asked, since_ns)
            segment.wake_worker(number)
            is_done = False
    return is_done


def _wipe_workers(segment: Segment) -> None:
    """Return once each worker has wiped, which it does between two rounds of its loop."""
    since_ns, deadline_s = time.monotonic_ns(), time.monotonic() + _WORKERS_TIMEOUT_S
    while not _ask_for_wipes(segment, since_ns):
        if time.monotonic() > deadline_s:
            raise DaemonError("a worker does not answer")
        time.sleep(_POLL_S)
