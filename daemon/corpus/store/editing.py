"""Give Python code a way to change the corpus: store batches, sweep, erase and expire."""

import contextlib
import ctypes
import functools
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.deletion import erasing
from ngramd.daemon.corpus.deletion.tombstones import add_tombstone, count_tombstones
from ngramd.daemon.corpus.index.table import Bucket
from ngramd.daemon.corpus.store import eviction, headers, storing
from ngramd.daemon.corpus.store.batch import Batch, Record
from ngramd.daemon.corpus.store.blocks import control_of, refresh
from ngramd.daemon.corpus.store.layout import BLOCK_CELLS, FIRST_VALUE, CorpusMemory, Tombstone
from ngramd.daemon.corpus.store.shares import PINNED_PERCENT_MAX
from ngramd.daemon.corpus.store.storing import Response, store_tokens
from ngramd.daemon.corpus.store.writer import Writer, wipe_scratch
from ngramd.shm.errors import DaemonError
from ngramd.shm.namespaces import NAME_SIZE_WORD, Namespace, namespace_words
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.memory import Span, clear_struct, read_at, size_of, struct_at, words
from ngramd.shm.native.structs import Struct, allocate, struct

_BLOCK_VALUES: Final = BLOCK_CELLS - FIRST_VALUE
_PINNED_PERCENT_LOADED_MAX: Final = PINNED_PERCENT_MAX + 5  # A load may pack pins less tightly.
_OPEN_RESPONSES: Final = 1 << 14  # This many are cached, so that a chunk need not seek their end.
_SWEPT_AT_ONCE: Final = 1024
_LOCK_TIMEOUT_S: Final = 30.0
_POLL_S: Final = 0.001

# The tasks of `_run_task`. The first two take a batch, and the next three an array of targets.
_FIND, _STORE, _MARK_SHARED, _EXPIRE, _ERASE = range(5)
_LOCK, _UNLOCK, _SWEEP, _HAS_MARGIN, _WIPE, _SCRUB, _ADD_TOMBSTONE = range(5, 12)


@struct
class _Outcome(Struct):
    header_position: int  # `find` fills in the header's position, the marks and the time.
    marks: int
    began_ms: int
    stored: int  # `store` fills in how many tokens were new.


@struct
class _Editing(Struct):
    writer: Writer
    count: int
    namespaces: int  # This and the next three are addresses of arrays.
    records: int
    outcomes: int
    targets: int  # Positions of headers, or for expiry, indices in the ring.
    tokens: Span
    unpinned: int
    is_being_read: bool
    tombstone: Tombstone
    bucket: Bucket
    responses: Annotated[list[Response], _OPEN_RESPONSES]


_namespace_of: Final = functools.lru_cache(maxsize=1024)(Namespace.of)


class Stored(NamedTuple):
    responses: int  # How many were new, or have grown.
    tokens: int
    unpinned: int  # How many responses there was no room to pin.


class Editor:
    """Edit the corpus from one process. A fork gets its own copy of the editor's state."""

    def __init__(self, corpus: CorpusMemory) -> None:
        self._corpus, self._state = corpus, allocate(_Editing)
        self._state.writer.corpus = corpus.view()
        self._run_task = functools.partial(compile_editor(), ctypes.addressof(self._state))

    def find(self, batch: Batch) -> NDArray[Any]:
        """Return the position, marks and time of each record's stored copy, or zeros."""
        return self._run_on_batch(_FIND, batch)

    def store(self, batch: Batch, is_journaled: bool = False) -> Stored:
        """Store the tokens that the corpus lacks. If that `is_journaled`, the fleet gets them."""
        self._state.unpinned, self._state.writer.is_journaled = 0, is_journaled
        stored = self._run_on_batch(_STORE, batch)["stored"]
        if self._state.writer.stuck_heartbeat == self._corpus.control.heartbeat + 1:
            raise self._stuck_error()
        return Stored(int(np.count_nonzero(stored)), int(stored.sum()), self._state.unpinned)

    def blocks_to_pin(self, batch: Batch) -> int:
        """Return an upper bound on how many more blocks pinning the batch would take."""
        is_new = self.find(batch)["marks"] & headers.IS_PINNED == 0
        if not is_new.any():
            return 0
        new = batch.only(is_new)
        chain_cells = new.by_namespace(lambda name: len(namespace_words(name)) - NAME_SIZE_WORD)
        chain_cells += _BLOCK_VALUES - 1  # A chain's last block may leave this many unused.
        cells = new.records["length"] + headers.HEADER_CELLS
        chains = np.minimum(cells / ((storing.PACKED_BLOCKS - 1) * _BLOCK_VALUES), 1)
        return int((cells + chains * chain_cells).sum()) // _BLOCK_VALUES + len(new.namespaces)

    def sweep(self) -> bool:
        """Sweep for a few milliseconds. Return False if the margin is free, or the lock is held."""
        return bool(self._run_task(_SWEEP, 0))

    def free_margin(self) -> None:
        """Sweep until the margin is free, so that nothing stored so far causes a later eviction."""
        while not self._run_task(_HAS_MARGIN, 0):
            if not self.sweep():
                time.sleep(_POLL_S)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the ring's lock, so that no block moves."""
        deadline_s = time.monotonic() + _LOCK_TIMEOUT_S
        while not self._run_task(_LOCK, 0):
            if time.monotonic() > deadline_s:
                raise self._stuck_error()
            time.sleep(_POLL_S)
        try:
            yield
        finally:
            self._run_task(_UNLOCK, 0)

    def erase(self, header_positions: NDArray[np.int64]) -> None:
        """Erase these responses. The caller must hold the ring's lock."""
        self._run_on_each(_ERASE, header_positions)

    def wipe_leftovers(self) -> None:
        """Wipe the ring's unused blocks and cells. The caller must hold the ring's lock."""
        self._run_task(_WIPE, 0)

    def scrub_table(self) -> int:
        return self._run_task(_SCRUB, 0)

    def mark_shared(self, header_positions: NDArray[np.int64]) -> None:
        self._run_on_each(_MARK_SHARED, header_positions)

    def add_tombstone(self, name: str, is_recursive: bool, until_ms: int) -> None:
        self._state.tombstone = Tombstone(until_ms, is_recursive, Namespace.of(name))
        self._run_task(_ADD_TOMBSTONE, 0)

    def expire(self, indices: NDArray[np.int64], until_ms: int, is_being_read: bool) -> bool:
        """Call `expire_block` for these indices of the ring. Return False if the lock is held."""
        if not self._run_task(_LOCK, 0):
            return False
        self._state.is_being_read = is_being_read
        self._run_on_each(_EXPIRE, indices, until_ms)
        self._run_task(_UNLOCK, 0)
        return True

    def _run_on_each(self, task: int, targets: NDArray[np.int64], until_ms: int = 0) -> None:
        targets = np.ascontiguousarray(targets, np.int64)
        self._state.targets, self._state.count = targets.ctypes.data, len(targets)
        self._run_task(task, until_ms)

    def _run_on_batch(self, task: int, batch: Batch) -> NDArray[Any]:
        names, state = batch.namespaces, self._state
        namespaces = (Namespace * len(names))(*map(_namespace_of, names))
        outcomes = np.zeros(len(batch.records), np.dtype(_Outcome))
        state.count, state.namespaces = len(outcomes), ctypes.addressof(namespaces)
        state.records, state.outcomes = batch.records.ctypes.data, outcomes.ctypes.data
        state.tokens = Span(batch.tokens.ctypes.data, len(batch.tokens))
        self._run_task(task, 0)
        return outcomes

    def _stuck_error(self) -> DaemonError:
        pid = self._corpus.control.lock_holder
        return DaemonError(f"process {pid} of the daemon seems to be frozen")


def compile_editor() -> Callable[[int, int, int], int]:
    return compile_entry(_run_task, nogil=True)


def _run_task(address: int, task: int, until_ms: int) -> int:
    """Run a task. They share an entry point, as each entry point makes a start slower."""
    state = struct_at(_Editing, address)
    writer, corpus = state.writer, state.writer.corpus
    refresh(corpus)
    if task <= _STORE:
        _run_on_records(state, task)
    elif task <= _ERASE:
        for number in range(state.count):
            target = read_at(np.int64, state.targets + 8 * number)
            if task == _MARK_SHARED:
                headers.add_mark(corpus, target, headers.SHARED, 0)
            elif task == _EXPIRE:
                erasing.expire_block(writer, target, until_ms, state.is_being_read)
            else:
                erasing.erase_response(writer, target)
    elif task == _LOCK:
        return int(eviction.try_lock(writer))
    elif task == _UNLOCK:
        _unlock(writer)
    elif task == _SWEEP and eviction.try_lock(writer):
        is_done = eviction.sweep(writer, eviction.margin_blocks(corpus), _SWEPT_AT_ONCE)
        _unlock(writer)
        return int(not is_done)
    elif task == _HAS_MARGIN:
        return int(eviction.free_blocks(corpus) >= eviction.margin_blocks(corpus))
    elif task == _WIPE:
        erasing.wipe_leftovers(writer)
    elif task == _SCRUB:
        return erasing.scrub_table(corpus, state.bucket)
    elif task == _ADD_TOMBSTONE:
        add_tombstone(corpus, state.tombstone)
    return 0


@kernel
def _run_on_records(state: _Editing, task: int) -> None:
    corpus, start = state.writer.corpus, 0
    for number in range(state.count):
        record = struct_at(Record, state.records + number * size_of(Record))
        outcome = struct_at(_Outcome, state.outcomes + number * size_of(_Outcome))
        namespace = struct_at(Namespace, state.namespaces + record.namespace * size_of(Namespace))
        if task == _STORE:
            outcome.stored = _store_record(state, namespace, record, start)
            start += record.length
        else:
            header = outcome.header_position = headers.find_header(corpus, namespace, record.id)
            outcome.marks = headers.marks_at(corpus, header) if header else 0
            outcome.began_ms = headers.began_ms_at(corpus, header) if header else 0


@kernel
def _store_record(state: _Editing, namespace: Namespace, record: Record, start: int) -> int:
    """Store a record whose tokens begin at `start` of the batch's. Return how many were new."""
    writer, response = state.writer, state.responses[record.id % _OPEN_RESPONSES]
    if response.id != record.id or record.offset == 0:
        clear_struct(response)
        response.id, response.began_ms, response.marks = record.id, record.began_ms, record.marks
    response.tombstones_seen = count_tombstones(writer.corpus)  # The caller read the ledger.
    if record.marks & headers.IS_PINNED and not _has_room_to_pin(writer, namespace, record):
        response.marks &= ~headers.IS_PINNED
        state.unpinned += 1
    tokens, stop, offset = words(state.tokens), start + record.length, record.offset
    stored = store_tokens(writer, namespace, response, tokens, start, stop, offset)
    if record.marks & headers.FINISHED:
        storing.finish_response(writer, namespace, response, offset + record.length)
    return stored


@kernel
def _unlock(writer: Writer) -> None:
    eviction.unlock(writer.corpus)
    wipe_scratch(writer)  # The supervisor sweeps, and every process that it forks has its memory.


@kernel
def _has_room_to_pin(writer: Writer, namespace: Namespace, record: Record) -> bool:
    corpus = writer.corpus
    refresh(corpus)
    blocks = control_of(corpus).pinned_blocks + record.length // _BLOCK_VALUES
    has_room = blocks < corpus.block_count * _PINNED_PERCENT_LOADED_MAX // 100
    return has_room or headers.find_header(corpus, namespace, record.id) != 0
