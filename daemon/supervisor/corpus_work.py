"""The work of corpus jobs: load the snapshot, and carry out the commands of `ngramd corpus`."""

import collections
import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ngramd.daemon.corpus.deletion.deleter import Deleter
from ngramd.daemon.corpus.persistence.loading import load_snapshot
from ngramd.daemon.corpus.persistence.snapshot import decode, encode
from ngramd.daemon.corpus.persistence.state_dir import StateDir
from ngramd.daemon.corpus.store.batch import UNDATED, Batch, now_ms
from ngramd.daemon.corpus.store.corpus import Store, list_namespaces
from ngramd.daemon.corpus.store.headers import FINISHED, IS_PINNED
from ngramd.daemon.corpus.store.shares import PINNED_PERCENT_MAX, share_blocks
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.corpus import Imported
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.segment import mailbox
from ngramd.shm.segment.mapping import Segment

Counts: TypeAlias = collections.Counter[str]  # The keys are the fields of `Imported`.


class CorpusWork:
    def __init__(self, config: DaemonConfig, segment: Segment) -> None:
        self._segment, self._figures = segment, segment.control.corpus
        self.state_dir = None if config.state_dir is None else StateDir(Path(config.state_dir))
        self.store = Store(config.corpus_bytes, config.retention_s, self.state_dir)
        self.deleter = Deleter(self.store, self.state_dir, segment, config.fleet is not None)
        self._corpus, self._ledger = self.store.corpus, self.store.ledger
        self._discards_excess = config.discard_excess
        segment.control.header.corpus_bytes = config.corpus_bytes
        self._figures.retention_s = config.retention_s or 0
        self._figures.has_state_dir = self.state_dir is not None

    def show_figures(self) -> None:
        corpus, control, figures = self._corpus, self._corpus.control, self._figures
        figures.held_bytes = corpus.bytes_of(control.held_blocks)
        figures.pinned_bytes = corpus.bytes_of(control.pinned_blocks)
        share = share_blocks(corpus.block_count, control.pinned_blocks, control.tenants)
        figures.share_bytes, figures.tenants = corpus.bytes_of(share), control.tenants
        figures.evicted_responses = control.evicted

    def load(self) -> str:
        """Load the snapshot and purge the folder. Return any warning."""
        assert self.state_dir
        loaded = load_snapshot(self.store, self.state_dir, self._discards_excess)
        self._segment.control.header.loaded_tokens += loaded.tokens
        if self.state_dir.snapshot.exists():
            logger.info("loaded %d responses of %d tokens from the snapshot", *loaded[:2])
            self._figures.saved_unix_ms = self.state_dir.snapshot.stat().st_mtime_ns // 1_000_000
        try:
            self.deleter.finish_start(self.state_dir, loaded.oldest_ms, loaded.has_forgotten)
        except DaemonError as error:  # The corpus has loaded, so the daemon can still serve.
            self._figures.is_deletion_stuck = self.deleter.needs_deletion()
            self.state_dir.warn(f"{error}. The daemon keeps trying.")
        return " ".join(self.state_dir.warnings)

    def serve(self, serial: int) -> None:
        """Read a command from the mailbox, carry it out, and answer it."""
        conversation = mailbox.Conversation(self._segment, serial)
        command = conversation.read_command()
        answer: object = None
        by = f"uid {command['uid']}" if type(command.get("uid")) is int else None
        match command:
            case {"action": "list"}:
                answer = list_namespaces(self.store)
            case {"action": "export", "namespaces": list() | None as only}:
                self.store.audit_log.add("export", by, namespaces=only and len(only))
                conversation.answer(encode(self._export(only)))
                return
            case {"action": "check_pins"}:
                self._check_pins(decode(conversation.read))
            case {"action": "import", "pin": bool(pin), "restore": bool(restore)}:
                answer = self._import(decode(conversation.read, for_import=True), pin, restore, by)
            case {"action": "forget", "namespace": str(name), "recursive": bool(is_recursive)}:
                answer = self.deleter.forget(name, is_recursive, by)
            case _:
                raise DaemonError("the daemon does not know this command")
        self.show_figures()
        conversation.answer([json.dumps(answer).encode()])

    def _export(self, only: list[Any] | None) -> Iterator[Batch]:
        names = None if only is None else set(map(str, only))
        for batch, _ in self.store.held():
            yield batch if names is None else batch.only(batch.by_namespace(names.__contains__))

    def _check_pins(self, batches: Iterable[Batch]) -> None:
        corpus, editor = self._corpus, self.store.editor
        wanted = sum(map(editor.blocks_to_pin, batches))
        room = corpus.block_count * PINNED_PERCENT_MAX // 100 - corpus.control.pinned_blocks
        if wanted > max(room, 0):
            sizes = (f"{corpus.bytes_of(max(n, 0)) / (1 << 20):.1f} MiB" for n in (wanted, room))
            raise DaemonError(
                "these pins need up to {}, and {} are left, as pins may take ".format(*sizes)
                + f"{PINNED_PERCENT_MAX}% of the corpus. Nothing was imported. "
                "Raise --corpus-size, or forget a pinned namespace."
            )

    def _import(self, batches: Iterable[Batch], pin: bool, restore: bool, by: object) -> Imported:
        """With a state folder, save the responses and then store them, so a failure adds none."""
        is_whole = False
        counts = collections.Counter(dict.fromkeys(Imported._fields, 0))
        admitted: Iterable[Batch] = (self._admit(batch, pin, restore, counts) for batch in batches)
        try:
            if self.state_dir:
                admitted = self._saved(self.state_dir, admitted, pin)
            for batch in admitted:
                self._store(batch, counts)
            is_whole = True
        finally:
            audit_log = self.store.audit_log
            audit_log.add("import", by, whole=is_whole, pin=pin, restore=restore, **counts)
        return Imported(**counts)

    def _admit(self, batch: Batch, pin: bool, restore: bool, counts: Counts) -> Batch:
        """Give imported responses their marks and times, and drop the forgotten and expired."""
        records = batch.records
        records["marks"] &= FINISHED if restore else FINISHED | UNDATED
        if pin:
            records["marks"] |= FINISHED | IS_PINNED
        records["began_ms"] = np.minimum(records["began_ms"], now_ms())
        self._ledger.refresh()
        if restore:  # Treat them as having begun just after the forget, at the earliest.
            after_ms = batch.by_namespace(self._ledger.forgotten_until_ms) + 1
            records["began_ms"] = np.maximum(records["began_ms"], after_ms)
        return self._filter(batch, counts)

    def _filter(self, batch: Batch, counts: Counts) -> Batch:
        """Count and drop the responses that are forgotten or have expired."""
        is_forgotten = self._ledger.covers(batch)
        is_expired = self.store.has_expired(batch) & ~is_forgotten
        counts.update(forgotten=int(is_forgotten.sum()), expired=int(is_expired.sum()))
        return batch.only(~(is_forgotten | is_expired))

    def _saved(self, state_dir: StateDir, batches: Iterable[Batch], pin: bool) -> Iterator[Batch]:
        """Yield the batches once the snapshot has all of them."""
        with contextlib.ExitStack() as resources:
            try:
                spool = resources.enter_context(state_dir.spooled(batches))
            except DaemonError as error:
                raise DaemonError(f"{error}. Nothing was imported.") from None
            if pin:  # A snapshot with too many pins would keep the next daemon from starting.
                self._check_pins(spool.batches())
            new = (batch.only(self.store.lacks(batch)) for batch in spool.batches())
            try:
                self.deleter.save_snapshot(state_dir, new)
            except DaemonError as error:
                raise DaemonError(f"{error}. Nothing was imported.") from None
            yield from spool.batches()

    def _store(self, batch: Batch, counts: Counts) -> None:
        with self._ledger.read_lock():
            batch = self._filter(batch, counts)  # The fleet may have brought a forget meanwhile.
            stored = self.store.add(batch, is_journaled=True)
        self._segment.control.header.loaded_tokens += stored.tokens
        present = len(batch.records) - stored.responses
        counts.update(responses=stored.responses, tokens=stored.tokens, present=present)
        if stored.unpinned:
            raise DaemonError("other pins have filled the corpus meanwhile, so not all are pinned")
