"""Keep this host's corpus and its fleet's log in step, one round trip at a time.

Storing a response twice does nothing, so after any doubt a host simply sends and reads again. It
reads the forgets before it stores or sends anything else, and gives the log any that it lacks.
"""

import io
import secrets
import time
from collections.abc import Iterator
from typing import Final

import numpy as np

from ngramd.daemon.corpus.audit import audit
from ngramd.daemon.corpus.batch import Batch, SnapshotError, join, read_frame
from ngramd.daemon.corpus.editing import Editor
from ngramd.daemon.corpus.forgetting import now_ms
from ngramd.daemon.corpus.heads import FINISHED, IS_PINNED, SHARED
from ngramd.daemon.corpus.ledger import Forgetting
from ngramd.daemon.corpus.store import Store
from ngramd.daemon.fleet.backlog import Backlog
from ngramd.daemon.fleet.log import FORGETS, PIECES, PINS, RESPONSES, Cursor, Entry, Log, Orders
from ngramd.daemon.fleet.outbox import Outbox, pin_keys
from ngramd.shm.log import logger
from ngramd.shm.wire.layout import FleetFigures

ENTRY_VERSION: Final = b"\x01"  # Then come the sender's 8 bytes, and a frame.
_HEAD_BYTES: Final = 9
_ENTRY_TOKENS: Final = 1 << 14
_PAGE_LEN: Final = 256
_PIECES_LIFE_MS: Final = 10_000
_BACKLOG_PARTS: Final = 6  # One of so many parts of a corpus's size holds about all its tokens.
_BACKLOG_BYTES_MIN: Final = 16 << 20
_CLOCK_SLACK_MS: Final = 60_000  # No response is taken to lie further in the future.


class Replicator:
    def __init__(self, log: Log, store: Store, figures: FleetFigures) -> None:
        self._log, self._store, self._ledger, self._figures = log, store, store.ledger, figures
        self._editor = Editor(store.corpus)
        self._outbox = Outbox(store, self._editor)
        self._head = ENTRY_VERSION + secrets.token_bytes(_HEAD_BYTES - 1)
        self._known: set[Forgetting] = set()  # The ledger's first `_known_len`.
        self._known_len = 0
        self.moved_s = 0.0  # When an entry last went either way.
        self._begin([])

    def _begin(self, first: list[Entry]) -> None:
        """With a log that is new to us."""
        self._first = first
        self._cursors: dict[str, Cursor] = dict.fromkeys((FORGETS, PINS, RESPONSES, PIECES))
        bytes_max = max(len(self._store.corpus.memory) // _BACKLOG_PARTS, _BACKLOG_BYTES_MIN)
        self._backlogs = {
            RESPONSES: Backlog(bytes_max, 1000 * (self._store.retention_s or 0)),
            PIECES: Backlog(bytes_max, _PIECES_LIFE_MS),
        }
        self._deletions: list[tuple[str, Cursor]] = []
        self._searches: dict[str, Cursor] = {}  # Second cursors, for what has been forgotten.
        self._owes_search = False
        self.start_over()

    def start_over(self) -> None:
        """After a failure. The server may have come back with an older copy."""
        self._cursors[FORGETS] = self._cursors[PINS] = None
        self._caught_up: set[str] = set()
        self._logged: set[Forgetting] = set()
        self._logged_len = 0  # So many of the ledger's are in the log.
        self._read_pins: set[int] = set()
        self._outbox.start_over()

    def do_round(self) -> bool:
        """Return whether the next is needed at once. After `LogError`, call `start_over`."""
        self._ledger.read_on()
        has_forgets, ledger_len = FORGETS in self._caught_up, len(self._ledger.forgettings)
        topics = [*self._cursors] if has_forgets else [FORGETS]
        if self._owes_search and not self._searches:
            self._searches, self._owes_search = dict.fromkeys((PINS, RESPONSES)), False
        outgoing = list(self._outbox.take()) if PINS in self._caught_up else []
        orders = Orders(self._deletions, list(self._trims()), list(self._missing_forgets()))
        orders.appends += [one for topic, batch in outgoing for one in self._encode(topic, batch)]
        cursors = [(topic, self._cursors[topic]) for topic in topics] + [*self._searches.items()]
        orders.reads = [(FORGETS, None, 1), *((*cursor, _PAGE_LEN) for cursor in cursors)]

        first, *pages = self._log.carry_out(orders)
        self._deletions = []
        if first != self._first or not first:
            if not first:
                self._log.carry_out(Orders(appends=[(FORGETS, b"")]))
            self._begin(first)
            return True
        self._outbox.confirm()
        self._figures.sent_tokens += sum(len(batch.tokens) for _, batch in outgoing)
        if has_forgets:
            self._logged_len = self._figures.shared_forgettings = ledger_len
        for topic, page in zip(topics, pages, strict=False):
            self._receive(topic, page)
        for topic, page in zip(list(self._searches), pages[len(topics) :], strict=True):
            self._search(topic, page)
        if orders.appends or any(pages):
            self.moved_s = time.monotonic()
        is_behind = len(self._caught_up) < len(self._cursors)
        is_behind |= any(len(page) == _PAGE_LEN for page in pages[: len(topics)])
        if not is_behind:
            self._figures.synced_unix_ms = now_ms()
        return is_behind or self._outbox.has_more or bool(self._searches or self._deletions)

    def _trims(self) -> Iterator[tuple[str, Cursor]]:
        for topic, backlog in self._backlogs.items():
            if (cursor := backlog.take_excess(now_ms())) is not None:
                yield topic, cursor

    def _missing_forgets(self) -> Iterator[tuple[str, bytes]]:
        """Whoever adds a forget also takes what it covers out of the log."""
        unchecked = self._ledger.forgettings[self._logged_len :] * (FORGETS in self._caught_up)
        for forgetting in unchecked:
            if forgetting not in self._logged:
                self._owes_search = True
                yield FORGETS, forgetting.line()

    def _encode(self, topic: str, batch: Batch) -> Iterator[tuple[str, bytes]]:
        if len(batch.records):
            batch.records["marks"] &= FINISHED | IS_PINNED
            for part in [batch] if topic == PIECES else batch.split(_ENTRY_TOKENS):
                yield topic, self._head + part.frame()

    def _receive(self, topic: str, page: list[Entry]) -> None:
        if topic == FORGETS:
            self._receive_forgets(page)
        elif page:
            self._receive_responses(topic, page)
        if page:
            self._cursors[topic] = page[-1].cursor
        if len(page) < _PAGE_LEN:
            self._caught_up.add(topic)
        elif topic == FORGETS:
            self._caught_up.discard(topic)

    def _receive_forgets(self, page: list[Entry]) -> None:
        received = []
        for entry in page:
            try:
                received += [Forgetting.parse(entry.data)] if entry.data else []
            except ValueError as error:
                logger.warning("a forget in the fleet's log is damaged, and is skipped: %s", error)
        self._logged.update(received)
        self._known.update(self._ledger.forgettings[self._known_len :])
        self._known_len = len(self._ledger.forgettings)
        if new := [one for one in dict.fromkeys(received) if one not in self._known]:
            self._ledger.add(new)  # The supervisor sees that, and erases.
        for name, is_recursive, _ in new:
            audit(self._store.audit_log, "forget", "the fleet", name=name, recursive=is_recursive)

    def _receive_responses(self, topic: str, page: list[Entry]) -> None:
        read_ms = now_ms()
        is_ours = [entry.data.startswith(self._head) for entry in page]
        wanted = [
            entry for entry, own in zip(page, is_ours, strict=True) if not own or topic != PIECES
        ]
        batches = dict(_decode(wanted))
        if topic != PIECES:
            self._delete_forgotten(topic, batches)
        if topic == PINS:
            self._note_pins(batches)
        theirs = [
            batch for entry, batch in batches.items() if not entry.data.startswith(self._head)
        ]
        if theirs:
            self._keep(join(theirs))
        for entry in page if topic in self._backlogs else ():
            batch = batches.get(entry) if topic == RESPONSES else None
            began_ms = read_ms if batch is None else int(batch.records["began_ms"].max())
            self._backlogs[topic].add(entry, min(began_ms, read_ms))

    def _keep(self, batch: Batch) -> None:
        records, latest_ms = batch.records, now_ms() + _CLOCK_SLACK_MS
        if records["began_ms"].max() > latest_ms:
            logger.warning("another host's clock is ahead, so a forget may miss its responses")
            records["began_ms"] = np.minimum(records["began_ms"], latest_ms)
        records["marks"] |= SHARED
        with self._ledger.unchanging():
            stored = self._editor.store(batch.only(~self._store.has_lapsed(batch)))
        self._figures.received_tokens += stored.tokens
        if stored.unpinned:
            logger.warning("the fleet's pins do not fit, so some are unpinned: raise --corpus-size")

    def _note_pins(self, batches: dict[Entry, Batch]) -> None:
        """Several hosts may each have given a new log the same pins."""
        for entry, batch in batches.items():
            keys = pin_keys(batch)
            if self._read_pins.issuperset(keys):
                self._deletions.append((PINS, entry.cursor))
            self._read_pins.update(keys)
            self._outbox.logged_pins.update(keys)

    def _search(self, topic: str, page: list[Entry]) -> None:
        self._delete_forgotten(topic, dict(_decode(page)))
        if len(page) < _PAGE_LEN:
            del self._searches[topic]
        else:
            self._searches[topic] = page[-1].cursor

    def _delete_forgotten(self, topic: str, batches: dict[Entry, Batch]) -> None:
        for entry, batch in batches.items() if self._ledger.forgettings else ():
            if self._ledger.covers(batch).any():
                self._deletions.append((topic, entry.cursor))


def _decode(entries: list[Entry]) -> Iterator[tuple[Entry, Batch]]:
    for entry in entries:
        try:
            if not entry.data.startswith(ENTRY_VERSION):
                raise SnapshotError("it is another program's, or a later release's")
            batch = read_frame(io.BytesIO(entry.data[_HEAD_BYTES:]).read)
        except SnapshotError as error:
            logger.warning("an entry of the fleet's log is skipped: %s", error)
            continue
        if batch and len(batch.records):
            yield entry, batch
