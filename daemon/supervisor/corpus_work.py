"""What the corpus's jobs do: load, save, purge, and carry out the commands of `ngramd corpus`."""

import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Final

import numpy as np

from ngramd.daemon.corpus.audit import audit
from ngramd.daemon.corpus.batch import Batch
from ngramd.daemon.corpus.editing import Editor
from ngramd.daemon.corpus.forgetting import now_ms, record_forget
from ngramd.daemon.corpus.heads import FINISHED, IS_PINNED
from ngramd.daemon.corpus.layout import NEVER_MS
from ngramd.daemon.corpus.listing import list_namespaces
from ngramd.daemon.corpus.reading import Reader
from ngramd.daemon.corpus.shares import PINNED_PERCENT_MAX, share_blocks
from ngramd.daemon.corpus.snapshot import decode, encode
from ngramd.daemon.corpus.state_dir import StateDir
from ngramd.daemon.corpus.store import Store
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.corpus import Imported
from ngramd.shm.admin.tallies import free_tallies
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.segment import mailbox
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import read_text

_WORKERS_TIMEOUT_S: Final = 20.0  # A frozen one is replaced before then.
_FLEET_TIMEOUT_S: Final = 3.0
_POLL_S: Final = 0.002
_READING_S: Final = 0.05  # A client has so long to read the drafts that are about to be wiped.


class CorpusWork:
    def __init__(self, config: DaemonConfig, segment: Segment) -> None:
        self._segment, self._figures = segment, segment.control.corpus
        self.state_dir = None if config.state_dir is None else StateDir(Path(config.state_dir))
        self.store = Store(config.corpus_bytes, config.retention_s, self.state_dir)
        self._corpus, self._ledger = self.store.corpus, self.store.ledger
        self._has_fleet = config.fleet is not None
        segment.control.header.corpus_bytes = config.corpus_bytes
        self._figures.retention_s = config.retention_s or 0
        self._figures.has_state_dir = self.state_dir is not None

    def show_figures(self) -> None:
        corpus, header, figures = self._corpus, self._corpus.header, self._figures
        figures.held_bytes = corpus.bytes_of(header.held_blocks)
        figures.pinned_bytes = corpus.bytes_of(header.pinned_blocks)
        share = share_blocks(corpus.block_count, header.pinned_blocks, header.tenants)
        figures.share_bytes, figures.tenants = corpus.bytes_of(share), header.tenants
        figures.evicted_responses = header.evicted

    def load(self) -> str:
        """Return any warning."""
        assert self.state_dir
        editor, responses, tokens, has_lapsed = Editor(self._corpus), 0, 0, False
        self._raise_bars(editor)
        with self.state_dir.opened() as snapshot:
            for batch in snapshot.batches() if snapshot else ():
                is_lapsed = self.store.has_lapsed(batch, bool(snapshot and snapshot.is_dated))
                has_lapsed |= bool(is_lapsed.any())
                stored = editor.store(batch.only(~is_lapsed))
                responses, tokens = responses + stored.responses, tokens + stored.tokens
                if stored.unpinned:
                    raise DaemonError(
                        f"the snapshot's pins need more than {PINNED_PERCENT_MAX}% of the corpus: "
                        "raise --corpus-size, or use `ngramd corpus forget --state-dir`"
                    )
        self._segment.control.header.loaded_tokens += tokens
        if snapshot:
            logger.info("loaded %d responses of %d tokens from the snapshot", responses, tokens)
            self._figures.saved_unix_ms = self.state_dir.snapshot.stat().st_mtime_ns // 1_000_000
        if has_lapsed:
            self.save()
        self.state_dir.purge_set_aside(self._ledger, (), False, self.store.expired_until_ms())
        self._corpus.header.purged_forgettings = len(self._ledger.forgettings)
        return " ".join(self.state_dir.warnings)

    def save(self) -> None:
        if self.state_dir:
            began_ms = now_ms()
            self.state_dir.save(found.batch for found in self.store.held())
            self._figures.saved_unix_ms = began_ms

    def purge(self) -> None:
        """Erase all that is forgotten or expired, from shared memory and from the state folder."""
        header, editor = self._corpus.header, Editor(self._corpus)
        count = len(self._ledger.forgettings)
        new = self._ledger.forgettings[header.purged_forgettings :]
        self._raise_bars(editor)
        header.expired_until_ms = expired_until_ms = self.store.expired_until_ms()
        self._wipe_lanes()  # From here on, no worker stores any of it.
        free_tallies(
            self._segment.control.namespaces, lambda name: any(one.covers(name) for one in new)
        )
        erased = self._erase(editor, expired_until_ms) if self._corpus.is_used else 0
        is_scrubbed = not (self._corpus.is_used and editor.scrub_table())
        if new:
            time.sleep(_READING_S)
            self._wipe_lanes()
            if not is_scrubbed:  # A worker may have written back a bucket that it had in hand.
                editor.scrub_table()
        if self.state_dir:
            self.save()
            self.state_dir.purge_set_aside(self._ledger, new, erased > 0, expired_until_ms)
        header.purged_forgettings = count

    def serve(self, serial: int) -> None:
        conversation = mailbox.Conversation(self._segment, serial)
        command = conversation.read_command()
        answer: object = None
        by = f"uid {command['uid']}" if type(command.get("uid")) is int else None
        match command:
            case {"action": "list"}:
                answer = list_namespaces(self.store)
            case {"action": "export", "namespaces": list() | None as only}:
                audit(self.store.audit_log, "export", by, namespaces=only and len(only))
                conversation.answer(encode(self._export(only)))
                return
            case {"action": "weigh"}:
                self._check_pins(decode(conversation.read))
            case {"action": "import", "dated": bool(), "pin": bool(), "restore": bool()}:
                answer = self._import(decode(conversation.read), command, by)
            case {"action": "forget", "namespace": str(name), "recursive": bool(is_recursive)}:
                held, log = (found.batch for found in self.store.held()), self.store.audit_log
                outcome = record_forget(self._ledger, log, held, name, is_recursive, by)
                self.purge()
                answer = outcome._replace(warnings=self._warnings_of_forget())
            case _:
                raise DaemonError("the daemon does not know this command")
        self.show_figures()
        conversation.answer([json.dumps(answer).encode()])

    def _warnings_of_forget(self) -> list[str]:
        """In a fleet, it waits a little for the log to have it."""
        warnings = self.state_dir.warnings if self.state_dir else []
        fleet, deadline_s = self._segment.control.fleet, time.monotonic() + _FLEET_TIMEOUT_S
        while self._has_fleet and fleet.shared_forgettings < len(self._ledger.forgettings):
            if time.monotonic() > deadline_s:
                unless = "" if self.state_dir else ", unless this daemon is stopped first"
                cause = read_text(fleet.problem) or "it is slow"
                late = f"the fleet's log has not taken this yet ({cause})"
                return [*warnings, f"{late}. Other hosts will forget once it has{unless}"]
            time.sleep(_POLL_S)
        return warnings

    def _export(self, only: list[Any] | None) -> Iterator[Batch]:
        names = None if only is None else set(map(str, only))
        for batch, _ in self.store.held():
            yield batch if names is None else batch.only(batch.by_namespace(names.__contains__))

    def _check_pins(self, batches: Iterable[Batch]) -> None:
        corpus, editor = self._corpus, Editor(self._corpus)
        wanted = sum(map(editor.blocks_to_pin, batches))
        room = corpus.block_count * PINNED_PERCENT_MAX // 100 - corpus.header.pinned_blocks
        if wanted > max(room, 0):
            sizes = (f"{corpus.bytes_of(max(n, 0)) / (1 << 20):.1f} MiB" for n in (wanted, room))
            raise DaemonError(
                "these pins need up to {}, and {} are left, as pins may take ".format(*sizes)
                + f"{PINNED_PERCENT_MAX}% of the corpus. Nothing was imported. "
                "Raise --corpus-size, or forget a pinned namespace."
            )

    def _import(self, batches: Iterable[Batch], command: dict[str, Any], by: object) -> Imported:
        editor, counts = Editor(self._corpus, is_journaled=True), np.zeros(5, np.int64)
        is_whole = False
        try:
            for batch in batches:
                counts += self._import_batch(editor, batch, command)
            is_whole = True
        finally:
            outcome, flags = Imported(*counts.tolist()), {k: command[k] for k in ("pin", "restore")}
            audit(self.store.audit_log, "import", by, whole=is_whole, **flags, **outcome._asdict())
        return outcome

    def _import_batch(self, editor: Editor, batch: Batch, command: dict[str, Any]) -> Imported:
        records = batch.records
        records["marks"] = FINISHED | IS_PINNED if command["pin"] else records["marks"] & FINISHED
        records["began_ms"] = np.minimum(records["began_ms"], now_ms())
        with self._ledger.unchanging():
            if command["restore"]:  # As if they had begun just after the forget.
                after_ms = batch.by_namespace(self._ledger.forgotten_until_ms) + 1
                records["began_ms"] = np.maximum(records["began_ms"], after_ms)
            is_forgotten = self._ledger.covers(batch, command["dated"] or command["restore"])
            is_lapsed = is_forgotten | self.store.has_expired(batch)
            stored = editor.store(batch.only(~is_lapsed))
        self._segment.control.header.loaded_tokens += stored.tokens
        if stored.unpinned:
            raise DaemonError("other pins have filled the corpus meanwhile, so not all are pinned")
        forgotten, lapsed = int(is_forgotten.sum()), int(is_lapsed.sum())
        present = len(records) - lapsed - stored.responses
        return Imported(stored.responses, stored.tokens, present, forgotten, lapsed - forgotten)

    def _raise_bars(self, editor: Editor) -> None:
        for forgetting in self._ledger.forgettings[self._corpus.header.purged_forgettings :]:
            for name in forgetting.spellings():
                editor.raise_bar(name, forgetting.is_recursive, forgetting.until_ms)

    def _erase(self, editor: Editor, expired_until_ms: int) -> int:
        """Return how many responses were forgotten."""
        header, forgotten = self._corpus.header, 0
        with editor.turn():
            header.oldest_ms = NEVER_MS
            for batch, places in Reader(self._corpus).scan():
                began_ms, can_expire = batch.records["began_ms"], ~batch.has(IS_PINNED)
                is_forgotten = self._ledger.covers(batch)
                is_lapsed = is_forgotten | (can_expire & (began_ms <= expired_until_ms))
                editor.erase(places["head"][is_lapsed])
                editor.note_age(int(began_ms[can_expire & ~is_lapsed].min(initial=NEVER_MS)))
                forgotten += int(is_forgotten.sum())
            editor.wipe_leftovers()
        return forgotten

    def _wipe_lanes(self) -> None:
        """Return once each worker has, which it does between two rounds of its loop."""
        stations = dict(enumerate(self._segment.control.workers[: self._segment.workers]))
        for station in stations.values():
            station.wipes_asked += 1
        deadline_s = time.monotonic() + _WORKERS_TIMEOUT_S
        for number, station in stations.items():
            while station.counters.wipes_done != station.wipes_asked:
                if time.monotonic() > deadline_s:
                    raise DaemonError(
                        f"worker {number} does not answer. The daemon will try again."
                    )
                self._segment.wake_worker(number)
                time.sleep(_POLL_S)
