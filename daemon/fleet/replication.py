"""Keep this host's corpus and its fleet's log in step, one round trip at a time.

Storing a response twice does nothing, so after any doubt a host simply sends and reads again. It
reads the forgets before it stores or sends anything else, and gives the log any that it lacks.
Every host deletes the entries that are forgotten or have expired, so that depends on no one host.
"""

import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import numpy as np

from ngramd.daemon.corpus.deletion.ledger import Forget, parse_lines
from ngramd.daemon.corpus.store.batch import Batch, join, now_ms
from ngramd.daemon.corpus.store.corpus import Store
from ngramd.daemon.corpus.store.headers import SHARED
from ngramd.daemon.corpus.store.layout import NEVER_MS
from ngramd.daemon.fleet.catalog import Catalog, Listing
from ngramd.daemon.fleet.entries import ENTRY_VERSION, PREFIX_BYTES, decode, encode
from ngramd.daemon.fleet.log import CHUNKS, FORGETS, PINS, RESPONSES, Cursor, Entry, Log, Orders
from ngramd.daemon.fleet.outbox import Outbox, Sent, pin_keys
from ngramd.daemon.fleet.residue import Residue
from ngramd.shm.log import logger
from ngramd.shm.wire.layout import FleetFigures

_TOPICS: Final = (FORGETS, PINS, RESPONSES, CHUNKS)
_PAGE_LEN: Final = 256
_DELETIONS_AT_ONCE: Final = 4096
_CHUNKS_LIFE_MS: Final = 10_000
_LOG_PARTS: Final = 6  # A log that is this many times smaller than a corpus holds about as much.
_LOG_BYTES_MIN: Final = 16 << 20
_CLOCK_SLACK_MS: Final = 60_000  # No response is taken to lie further in the future.
_PINS_CHECK_S: Final = 1.0


@dataclass
class _Reading:
    """This is what the host has learned from one pass over the log. It holds no tokens."""

    first: list[Entry]  # The first entry of the forgets, which tells this log from an earlier one.
    catalogs: dict[str, Catalog]
    stored: set[tuple[str, Cursor]]  # An earlier pass has put these entries into the corpus.
    cursors: dict[str, Cursor] = field(default_factory=lambda: dict.fromkeys(_TOPICS))
    caught_up: set[str] = field(default_factory=set)
    forgets: set[Forget] = field(default_factory=set)
    pins: set[int] = field(default_factory=set)
    logged_len: int = 0  # How many of the ledger's first forgets are in the log.
    applied_len: int = 0  # How many have been applied to the catalogs.
    # These are sent in every round until the log has confirmed them.
    deletions: list[tuple[str, Cursor]] = field(default_factory=list)
    trims: dict[str, Cursor] = field(default_factory=dict)
    needs_reread: bool = False  # The log may differ from what this pass saw.


class Handover(NamedTuple):
    """This is all that a new process needs to go on where the last one ended."""

    prefix: bytes
    reading: _Reading
    sent: Sent


class Replicator:
    def __init__(
        self, log: Log, store: Store, figures: FleetFigures, handover: Handover | None = None
    ) -> None:
        self._log, self._store, self._ledger, self._figures = log, store, store.ledger, figures
        self._residue = Residue(store)
        self._outbox = Outbox(store, self._residue, handover and handover.sent)
        self._span_ms = int(1000 * store.expiry_interval_s) if store.retention_s else None
        self._rewritten: list[tuple[str, Batch]] = []  # What is left of partly forgotten entries.
        self._next_pins_check_s = 0.0
        self.moved_s = 0.0  # When an entry was last sent or received.
        if handover:
            self._prefix, self._reading = handover.prefix, handover.reading
        else:
            self._prefix = ENTRY_VERSION + secrets.token_bytes(PREFIX_BYTES - 1)
            self._read_from_start([], set())

    def must_hand_over(self, is_idle: bool, is_old: bool) -> bool:
        """Return whether this process holds deleted responses, and is to be replaced now."""
        self._ledger.refresh()
        if self._residue.has_forgotten():
            return is_idle or (is_old and not self._rewritten)
        return is_old and self._residue.is_stale()

    def hand_over(self) -> Handover:
        """Return the state for the next process. Call this between rounds, as the last call."""
        return Handover(self._prefix, self._reading, self._outbox.hand_over())

    def start_over(self) -> None:
        """Recover from a failure, after which the server may have come back with an older dump."""
        self._reading.caught_up.clear()
        self._reading.needs_reread = True
        self._outbox.start_over()
        self._outbox.check_pins(self._reading.pins)

    def do_round(self) -> bool:
        """Make one round trip, and return whether another is needed at once.

        If this raises `LogError`, call `start_over`.
        """
        self._ledger.refresh()
        reading, ledger_len = self._reading, len(self._ledger.forgets)
        topics = _TOPICS if FORGETS in reading.caught_up else _TOPICS[:1]
        may_send = reading.caught_up >= {FORGETS, PINS}
        self._find_deletions()
        orders = Orders(reading.deletions[:_DELETIONS_AT_ONCE], list(reading.trims.items()))
        outgoing = [*self._rewritten, *self._outbox.take()] if may_send else []
        orders.appends = list(self._encode(outgoing)) if may_send else []
        orders.reads = [(topic, reading.cursors[topic], _PAGE_LEN) for topic in topics]
        first_pin = self._find_pin_to_check() if may_send else None
        orders.reads += [(FORGETS, None, 1), (PINS, None, 1)][: 1 if first_pin is None else 2]

        pages = self._log.carry_out(orders)
        first, *first_pins = pages[len(topics) :]
        if first != reading.first or not first:
            if not first:
                self._log.carry_out(Orders(appends=[(FORGETS, b"")]))
            self._outbox.start_over()
            self._read_from_start(first, set())
            return True
        del reading.deletions[: len(orders.deletions)]
        reading.trims.clear()
        if may_send:
            self._outbox.confirm()
            self._rewritten, reading.logged_len = [], ledger_len
            self._figures.sent_tokens += sum(len(batch.tokens) for _, batch in outgoing)
        for topic, page in zip(topics, pages, strict=False):
            self._receive(topic, page)
        if first_pins:
            self._check_first_pin(first_pin, first_pins[0])
        if orders.appends or any(pages[: len(topics)]):
            self.moved_s = time.monotonic()
        is_behind = not may_send or len(reading.caught_up) < len(_TOPICS)
        is_behind |= any(len(page) == _PAGE_LEN for page in pages)
        return self._end_round(is_behind, ledger_len)

    def _end_round(self, is_behind: bool, ledger_len: int) -> bool:
        """Report how far this host has got, and return whether it has more to do at once."""
        reading = self._reading
        is_deleting = bool(reading.deletions or self._rewritten)
        if reading.needs_reread:
            # Wait until the log accepts writes, or a full one would be read over and over.
            if not (is_behind or is_deleting or self._outbox.has_more):
                catalogs = reading.catalogs.items()
                stored = {(topic, cursor) for topic, one in catalogs for cursor in one.listings}
                self._read_from_start(reading.first, stored)
            return True
        if not is_behind:
            reading.stored.clear()
            self._figures.synced_unix_ms = now_ms()
            if not (is_deleting or self._residue.has_forgotten()):
                self._figures.shared_forgets = ledger_len
        has_new_forget = ledger_len < len(self._ledger.forgets)
        return is_behind or is_deleting or has_new_forget or self._outbox.has_more

    def _read_from_start(self, first: list[Entry], stored: set[tuple[str, Cursor]]) -> None:
        bytes_max = max(len(self._store.corpus.memory) // _LOG_PARTS, _LOG_BYTES_MIN)
        catalogs = {PINS: Catalog(), RESPONSES: Catalog(bytes_max), CHUNKS: Catalog(bytes_max)}
        self._reading = _Reading(first, catalogs, stored)
        self._outbox.check_pins(())

    def _find_deletions(self) -> None:
        """Queue the trims and deletions of entries that are in excess, expired or forgotten."""
        reading, ledger, time_ms = self._reading, self._ledger, now_ms()
        for topic, catalog in reading.catalogs.items():
            if (last := catalog.take_excess(time_ms)) is not None:
                reading.trims[topic] = last
            going = catalog.take_expired(time_ms)
            if reading.applied_len < len(ledger.forgets):
                forgotten, has_partial = catalog.take_forgotten(ledger.forgotten_until_ms)
                going += forgotten
                reading.needs_reread |= has_partial  # To rewrite it, it must be read again.
            reading.deletions += [(topic, cursor) for cursor in going]
        reading.applied_len = len(ledger.forgets)

    def _encode(self, outgoing: list[tuple[str, Batch]]) -> Iterator[tuple[str, bytes]]:
        """Yield the entries to append: the forgets that the log lacks, and then `outgoing`."""
        for forget in self._ledger.forgets[self._reading.logged_len :]:
            if forget not in self._reading.forgets:
                yield FORGETS, forget.line()
        for topic, batch in outgoing:
            for data in encode(topic, batch, self._prefix, self._span_ms):
                yield topic, data

    def _find_pin_to_check(self) -> Cursor:
        """Now and then, return the cursor of the first pin, as a server may evict just that key."""
        if time.monotonic() < self._next_pins_check_s:
            return None
        self._next_pins_check_s = time.monotonic() + _PINS_CHECK_S
        return next(iter(self._reading.catalogs[PINS].listings), None)

    def _check_first_pin(self, expected: Cursor, page: list[Entry]) -> None:
        if page and (batch := decode(page[0].data)):
            self._residue.note(batch)
        # A forget that has just arrived may be why the first pin is gone.
        is_explained = self._reading.applied_len < len(self._ledger.forgets)
        if not (is_explained or (page and page[0].cursor == expected)):
            self._reading.needs_reread = True

    def _receive(self, topic: str, page: list[Entry]) -> None:
        if page:
            if topic == FORGETS:
                self._receive_forgets(page)
            else:
                self._receive_responses(topic, page)
            self._reading.cursors[topic] = page[-1].cursor
        if len(page) < _PAGE_LEN:
            self._reading.caught_up.add(topic)
        elif topic == FORGETS:
            self._reading.caught_up.discard(topic)

    def _receive_forgets(self, page: list[Entry]) -> None:
        received = list(parse_lines((entry.data for entry in page), "the fleet's forgets"))
        self._reading.forgets.update(received)
        known = set(self._ledger.forgets)
        new = [one for one in dict.fromkeys(received) if one not in known]
        for name, is_recursive, _ in new:
            self._store.audit_log.add("forget", "the fleet", name=name, recursive=is_recursive)
        if new:
            self._ledger.add(new)  # The supervisor sees that, and erases.

    def _receive_responses(self, topic: str, page: list[Entry]) -> None:
        theirs, read_ms = [], now_ms()
        for entry in page:
            batch = decode(entry.data)
            if batch:
                self._residue.note(batch)
            if batch and self._is_unwanted(topic, batch):
                self._reading.deletions.append((topic, entry.cursor))
            else:
                listing = self._describe(topic, entry, batch, read_ms)
                self._reading.catalogs[topic].add(entry.cursor, listing)
            is_stored = (topic, entry.cursor) in self._reading.stored
            if batch and not (is_stored or entry.data.startswith(self._prefix)):
                theirs.append(batch)
        if theirs:
            self._keep(topic, join(theirs))

    def _is_unwanted(self, topic: str, batch: Batch) -> bool:
        """Return whether an entry is forgotten or repeats pins. Queue any part that is to stay."""
        if batch.records["began_ms"].min() <= self._ledger.latest_ms:
            is_forgotten = self._ledger.covers(batch)
            if is_forgotten.any():
                if topic != CHUNKS and not is_forgotten.all():
                    self._rewritten.append((topic, batch.only(~is_forgotten)))
                return True
        if topic != PINS:
            return False
        keys = pin_keys(batch)  # Several hosts may each have given a new log the same pins.
        is_repeat = self._reading.pins.issuperset(keys)
        self._reading.pins.update(keys)
        self._outbox.note_pins(keys)
        return is_repeat

    def _describe(self, topic: str, entry: Entry, batch: Batch | None, read_ms: int) -> Listing:
        times_ms = batch.records["began_ms"].tolist() if batch else [read_ms]
        oldest_ms, due_ms, retention_s = min(times_ms), NEVER_MS, self._store.retention_s
        if retention_s and topic != PINS:
            due_ms = min(oldest_ms, read_ms) + 1000 * retention_s
        if topic == CHUNKS:  # A chunk entry that is partly forgotten is deleted whole.
            due_ms, times_ms = min(due_ms, read_ms + _CHUNKS_LIFE_MS), [oldest_ms]
        namespaces = tuple(map(sys.intern, batch.namespaces if batch else ()))
        return Listing(len(entry.data), due_ms, namespaces, oldest_ms, max(times_ms))

    def _keep(self, topic: str, batch: Batch) -> None:
        """Store other hosts' responses, except those that are forgotten or have expired."""
        records, latest_ms = batch.records, now_ms() + _CLOCK_SLACK_MS
        if records["began_ms"].max() > latest_ms:
            logger.warning("another host's clock is ahead, so a forget may miss its responses")
            records["began_ms"] = np.minimum(records["began_ms"], latest_ms)
        records["marks"] |= SHARED
        with self._ledger.read_lock():
            batch = batch.only(~self._store.must_delete(batch))
            if topic == CHUNKS:
                stored = self._store.editor.store(batch)
            else:
                stored = self._store.add(batch, takes_later=True)
        self._figures.received_tokens += stored.tokens
        if stored.unpinned:
            logger.warning("the fleet's pins do not fit, so some are unpinned: raise --corpus-size")
