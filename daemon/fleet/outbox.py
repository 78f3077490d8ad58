"""Find the responses that this host has yet to send to the fleet's log.

Writers note their work in the corpus's journal, which is a ring that never waits. The corpus itself
is the queue behind it: after any gap, a scan finds the responses that are not marked as shared.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.store.batch import Batch
from ngramd.daemon.corpus.store.corpus import Store
from ngramd.daemon.corpus.store.headers import FINISHED, IS_PINNED
from ngramd.daemon.corpus.store.layout import JOURNAL_LEN, JournalEntry
from ngramd.daemon.corpus.store.reading import Found, Reader
from ngramd.daemon.fleet.log import CHUNKS, PINS, RESPONSES
from ngramd.daemon.fleet.residue import Residue

_ENTRIES_AT_ONCE: Final = 8192
# A response is marked as shared this long after it was sent. If the log is lost sooner, we resend.
_SETTLING_S: Final = 5.0
# Scans find what the journal cannot show: responses that never finish.
_SCAN_INTERVAL_S: Final = 60.0


def pin_keys(batch: Batch) -> list[int]:
    """Return a key for each response. One that was forgotten and restored has another time."""
    return [id << 64 | began_ms for id, began_ms in batch.records[["id", "began_ms"]].tolist()]


@dataclass
class Sent:
    """Record how much of this host's corpus the log has received. It holds no tokens."""

    confirmed_len: int  # How many journal entries the log has received.
    needs_scan: bool = True
    pins: set[int] = field(default_factory=set)
    # These responses are sent but not yet marked. A key is `header position << 1 | is finished`.
    unsettled: set[int] = field(default_factory=set)
    settling: deque[tuple[float, NDArray[np.int64]]] = field(default_factory=deque)


class Outbox:
    def __init__(self, store: Store, residue: Residue, sent: Sent | None) -> None:
        self._store, self._control = store, store.corpus.control
        self._journal = np.frombuffer(self._control.journal, np.dtype(JournalEntry))  # type: ignore[call-overload]
        self._follower, self._scanner = Reader(store.corpus), Reader(store.corpus)
        self._control.has_journal = True
        self._residue, self._sent = residue, sent or Sent(self._control.journal_len)
        self._taken_len, self._scanned_len = self._sent.confirmed_len, -1
        self._unwritten = -1  # The journal entry that was incomplete at the last look.
        self._scan: Iterator[Found] | None = None
        self._next_scan_s = time.monotonic() + _SCAN_INTERVAL_S

    @property
    def has_more(self) -> bool:
        is_far_behind = self._control.journal_len - self._taken_len > _ENTRIES_AT_ONCE
        return is_far_behind or self._sent.needs_scan or self._scan is not None

    def take(self) -> Iterator[tuple[str, Batch]]:
        """Yield batches to send, each with its topic. Afterwards call `confirm` or `start_over`."""
        entries, found_count = self._take_journal(), 0
        for found in self._follower.follow(entries):
            self._residue.note(batch := found.batch)
            found_count += len(batch.records)
            is_chunk = ~batch.has(FINISHED | IS_PINNED) & (batch.records["length"] > 0)
            yield CHUNKS, batch.only(is_chunk & ~self._store.must_delete(batch))
            yield from self._take_whole(found, batch.has(FINISHED))
        # The sweep may have moved a response since its entry was written.
        self._sent.needs_scan |= found_count < len(entries)
        if scanned := self._scan_on():
            self._residue.note(batch := scanned.batch)
            yield from self._take_whole(scanned, ~batch.has(IS_PINNED) | batch.has(FINISHED))

    def confirm(self) -> None:
        """Record that the log has received all that `take` yielded."""
        sent = self._sent
        sent.confirmed_len = self._taken_len
        while sent.settling and sent.settling[0][0] < time.monotonic():
            keys = sent.settling.popleft()[1]
            self._store.editor.mark_shared(keys >> 1)
            sent.unsettled.difference_update(keys.tolist())

    def start_over(self) -> None:
        """Send again what was sent lately, which the log may have lost."""
        self._taken_len, self._scan, self._sent.needs_scan = self._sent.confirmed_len, None, True
        self._sent.settling.clear()
        self._sent.unsettled.clear()

    def check_pins(self, logged: Iterable[int]) -> None:
        """Resend every pin except `logged`, and any that `note_pins` reports in the meantime."""
        self._sent.pins, self._sent.needs_scan = set(logged), True

    def note_pins(self, logged: Iterable[int]) -> None:
        self._sent.pins.update(logged)

    def hand_over(self) -> Sent:
        self._sent.needs_scan |= self._scan is not None
        return self._sent

    def _take_journal(self) -> NDArray[Any]:
        """Consume the new journal entries, and return the first one for each response."""
        length = self._control.journal_len
        if length - self._taken_len > JOURNAL_LEN:
            self._taken_len, self._sent.needs_scan = length, True
        numbers = np.arange(self._taken_len, min(length, self._taken_len + _ENTRIES_AT_ONCE))
        entries = self._journal[numbers % JOURNAL_LEN]
        sums = entries["header_position"] + entries["after"] + entries["offset"] + numbers + 1
        is_whole = entries["checksum"] == sums
        count = len(entries) if is_whole.all() else int(is_whole.argmin())
        if count < len(entries) and numbers[count] == self._unwritten:  # Its writer was killed.
            count, self._sent.needs_scan = len(entries), True
        self._taken_len = self._unwritten = self._taken_len + count
        if count == len(entries):
            self._unwritten = -1
        entries = entries[:count][is_whole[:count]]
        return np.take(
            entries, np.sort(np.unique(entries["header_position"], return_index=True)[1])
        )

    def _scan_on(self) -> Found | None:
        now_s, length = time.monotonic(), self._control.journal_len
        is_due = now_s > self._next_scan_s and length != self._scanned_len
        if self._scan is None and (is_due or self._sent.needs_scan):
            self._scan, self._sent.needs_scan = self._scanner.scan(skips_shared=True), False
            self._next_scan_s, self._scanned_len = now_s + _SCAN_INTERVAL_S, length
        found = next(self._scan, None) if self._scan else None
        if found is None:
            self._scan = None
        return found

    def _take_whole(
        self, found: Found, is_wanted: NDArray[np.bool_]
    ) -> Iterator[tuple[str, Batch]]:
        is_wanted = is_wanted & (found.batch.records["length"] > 0)
        if not is_wanted.any():
            return
        batch, origins = found.only(is_wanted & ~self._store.must_delete(found.batch))
        is_pinned = batch.has(IS_PINNED)
        pins = batch.only(is_pinned)
        yield PINS, pins.only(_add_new(self._sent.pins, pin_keys(pins)))
        keys = (origins["header_position"] << 1 | batch.has(FINISHED))[~is_pinned]
        is_new = _add_new(self._sent.unsettled, keys.tolist())
        self._sent.settling.append((time.monotonic() + _SETTLING_S, keys[is_new]))
        yield RESPONSES, batch.only(~is_pinned).only(is_new)


def _add_new(known: set[int], keys: list[int]) -> NDArray[np.bool_]:
    is_new = np.array([key not in known for key in keys], np.bool_)
    known.update(keys)
    return is_new
