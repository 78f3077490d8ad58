"""Change the corpus from Python: store batches, sweep, bar, erase and expire."""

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
from ngramd.daemon.corpus.store import eviction, headers
from ngramd.daemon.corpus.store.batch import Batch, Record
from ngramd.daemon.corpus.store.blocks import header_of, refresh
from ngramd.daemon.corpus.store.chains import PACKED_BLOCKS, Response
from ngramd.daemon.corpus.store.layout import BLOCK_CELLS, FIRST_VALUE, CorpusMemory, Tombstone
from ngramd.daemon.corpus.store.shares import PINNED_PERCENT_MAX
from ngramd.daemon.corpus.store.storing import finish_response, store_tokens
from ngramd.daemon.corpus.store.writer import Writer, wipe_scratch
from ngramd.shm.errors import DaemonError
from ngramd.shm.namespaces import NAME_SIZE_WORD, Namespace, namespace_words
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.memory import Span, address_of, clear, read_at, struct_at, words
from ngramd.shm.native.structs import Struct, allocate, struct

_BLOCK_VALUES: Final = BLOCK_CELLS - FIRST_VALUE
_PINNED_PERCENT_LOADED_MAX: Final = PINNED_PERCENT_MAX + 5  # They may be packed otherwise.
_OPEN_RESPONSES: Final = 1 << 14  # So many are remembered, so that a piece need not seek the end.
_SWEPT_AT_ONCE: Final = 1024
_TURN_TIMEOUT_S: Final = 30.0
_POLL_S: Final = 0.001

# What `_run_task` does.
_FIND, _MARK_SHARED, _EXPIRE, _ERASE, _WIPE, _SCRUB, _ADD_TOMBSTONE, _HAS_MARGIN, _END_TURN = range(
    9
)


@struct
class _Outcome(Struct):
    head: int  # Of the response as it was found,
    marks: int  # and these too.
    began_ms: int
    stored: int  # New tokens.


@struct
class _Editing(Struct):
    writer: Writer
    count: int
    namespaces: int  # Addresses of arrays.
    records: int
    outcomes: int
    heads: int  # Or places in the ring, for expiry.
    tokens: Span
    unpinned: int
    is_being_read: bool
    tombstone: Tombstone
    bucket: Bucket
    responses: Annotated[list[Response], _OPEN_RESPONSES]


_NAMESPACE_BYTES, _RECORD_BYTES, _OUTCOME_BYTES, _RESPONSE_BYTES = map(
    ctypes.sizeof, (Namespace, Record, _Outcome, Response)
)


class Stored(NamedTuple):
    responses: int  # That were new, or have grown.
    tokens: int
    unpinned: int  # There was no room to pin so many.


class Editor:
    """One process's. What it stores is offered to the fleet if it `is_journaled`."""

    def __init__(self, corpus: CorpusMemory, is_journaled: bool = False) -> None:
        self._corpus = corpus
        self._state = allocate(_Editing)
        self._state.writer.corpus, self._state.writer.is_journaled = corpus.view(), is_journaled
        address = ctypes.addressof(self._state)
        self._store_all, self._sweep, self._run_task = (
            functools.partial(entry, address) for entry in compile_editor()
        )

    def find(self, batch: Batch) -> NDArray[Any]:
        """Return the `head`, `marks` and `began_ms` of each record's stored copy, or zeros."""
        return self._run(batch, lambda: self._run_task(_FIND, 0))

    def store(self, batch: Batch) -> Stored:
        """Store the tokens that the corpus does not have yet."""
        self._state.unpinned = 0
        stored = self._run(batch, self._store_all)["stored"]
        if self._state.writer.stuck_beat == self._corpus.header.sweeper_beat + 1:
            raise self._stuck()
        return Stored(int(np.count_nonzero(stored)), int(stored.sum()), self._state.unpinned)

    def blocks_to_pin(self, batch: Batch) -> int:
        """At most."""
        is_new = self.find(batch)["marks"] & headers.IS_PINNED == 0
        if not is_new.any():
            return 0
        new = batch.only(is_new)
        chain_cells = new.by_namespace(lambda name: len(namespace_words(name)) - NAME_SIZE_WORD)
        chain_cells += _BLOCK_VALUES - 1  # What its last block may leave unused.
        cells = new.records["length"] + headers.HEADER_CELLS
        chains = np.minimum(cells / ((PACKED_BLOCKS - 1) * _BLOCK_VALUES), 1)
        return int((cells + chains * chain_cells).sum()) // _BLOCK_VALUES + len(new.namespaces)

    def sweep(self) -> bool:
        """Go on for a few milliseconds. False if the margin is free, or another is sweeping."""
        return bool(self._sweep(_SWEPT_AT_ONCE))

    def free_margin(self) -> None:
        """Return once the sweep has evicted all that it will for what is stored."""
        while not self._run_task(_HAS_MARGIN, 0):
            if not self.sweep():
                time.sleep(_POLL_S)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """No block moves meanwhile."""
        deadline_s = time.monotonic() + _TURN_TIMEOUT_S
        while not self._sweep(0):
            if time.monotonic() > deadline_s:
                raise self._stuck()
            time.sleep(_POLL_S)
        try:
            yield
        finally:
            self._run_task(_END_TURN, 0)

    def erase(self, heads: NDArray[np.int64]) -> None:
        """In a turn."""
        self._poll_headers(_ERASE, heads)

    def wipe_leftovers(self) -> None:
        """In a turn."""
        self._run_task(_WIPE, 0)

    def scrub_table(self) -> int:
        return int(self._run_task(_SCRUB, 0))

    def mark_shared(self, heads: NDArray[np.int64]) -> None:
        self._poll_headers(_MARK_SHARED, heads)

    def add_tombstone(self, name: str, is_recursive: bool, until_ms: int) -> None:
        self._state.tombstone = Tombstone(until_ms, is_recursive, Namespace.of(name))
        self._run_task(_ADD_TOMBSTONE, 0)

    def expire(self, places: NDArray[np.int64], until_ms: int, is_being_read: bool) -> bool:
        """Call `expire_block` for these places, or return False if another process has the turn."""
        if not self._sweep(0):
            return False
        self._state.is_being_read = is_being_read
        self._poll_headers(_EXPIRE, places, until_ms)
        self._run_task(_END_TURN, 0)
        return True

    def _poll_headers(self, task: int, heads: NDArray[np.int64], argument: int = 0) -> None:
        heads = np.ascontiguousarray(heads, np.int64)
        self._state.heads, self._state.count = heads.ctypes.data, len(heads)
        self._run_task(task, argument)

    def _run(self, batch: Batch, call: Callable[[], Any]) -> NDArray[Any]:
        names, state = batch.namespaces, self._state
        namespaces = (Namespace * len(names))(*map(_namespace_of, names))
        outcomes = np.zeros(len(batch.records), np.dtype(_Outcome))
        state.count, state.namespaces = len(outcomes), ctypes.addressof(namespaces)
        state.records, state.outcomes = batch.records.ctypes.data, outcomes.ctypes.data
        state.tokens = Span(batch.tokens.ctypes.data, len(batch.tokens))
        call()
        return outcomes

    def _stuck(self) -> DaemonError:
        return DaemonError(
            f"process {self._corpus.header.sweeper} of the daemon seems to be frozen"
        )


_namespace_of: Final = functools.lru_cache(maxsize=1024)(Namespace.of)


def compile_editor() -> tuple[Callable[..., Any], ...]:
    return tuple(compile_entry(entry, nogil=True) for entry in (_store_all, _sweep, _run_task))


def _store_all(address: int) -> None:
    state = struct_at(_Editing, address)
    writer, start = state.writer, 0
    for number in range(state.count):
        record, outcome = _record_at(state, number), _outcome_at(state, number)
        namespace = _namespace_at(state, record.namespace)
        response = state.responses[record.id % _OPEN_RESPONSES]
        if response.id != record.id or record.offset == 0:
            clear(address_of(response), _RESPONSE_BYTES)
            response.id, response.began_ms, response.marks = (
                record.id,
                record.began_ms,
                record.marks,
            )
        response.tombstones_seen = count_tombstones(
            writer.corpus
        )  # The caller has read the ledger.
        if record.marks & headers.IS_PINNED and not _has_room_to_pin(writer, namespace, record):
            response.marks &= ~headers.IS_PINNED
            state.unpinned += 1
        tokens, stop, offset = words(state.tokens), start + record.length, record.offset
        outcome.stored = store_tokens(writer, namespace, response, tokens, start, stop, offset)
        if record.marks & headers.FINISHED:
            finish_response(writer, namespace, response, offset + record.length)
        start = stop


def _sweep(address: int, count: int) -> int:
    """With a count of 0, only begin a turn, and return whether that could be done."""
    writer = struct_at(_Editing, address).writer
    if not eviction.begin_turn(writer):
        return False
    if count == 0:
        return True
    is_done = eviction.sweep(writer, eviction.margin_blocks(writer.corpus), count)
    eviction.end_turn(writer.corpus)
    wipe_scratch(writer)  # The supervisor sweeps, and every process that it forks has its memory.
    return not is_done


def _run_task(address: int, task: int, argument: int) -> int:
    """One entry for many small tasks, as each would add to the time that a start takes."""
    state = struct_at(_Editing, address)
    writer, corpus = state.writer, state.writer.corpus
    refresh(corpus)
    for number in range(state.count if task <= _ERASE else 0):
        if task == _FIND:
            record, outcome = _record_at(state, number), _outcome_at(state, number)
            outcome.head = headers.find_header(
                corpus, _namespace_at(state, record.namespace), record.id
            )
            outcome.marks = headers.marks_at(corpus, outcome.head) if outcome.head else 0
            outcome.began_ms = headers.began_ms_at(corpus, outcome.head) if outcome.head else 0
        elif task == _MARK_SHARED:
            headers.add_mark(corpus, read_at(np.int64, state.heads + 8 * number), headers.SHARED, 0)
        elif task == _EXPIRE:
            place = read_at(np.int64, state.heads + 8 * number)
            erasing.expire_block(writer, place, argument, state.is_being_read)
        else:
            erasing.erase_response(writer, read_at(np.int64, state.heads + 8 * number))
    if task == _WIPE:
        erasing.wipe_leftovers(writer)
    elif task == _ADD_TOMBSTONE:
        add_tombstone(corpus, state.tombstone)
    elif task == _HAS_MARGIN:
        return int(eviction.free_blocks(corpus) >= eviction.margin_blocks(corpus))
    elif task == _END_TURN:
        eviction.end_turn(corpus)
        wipe_scratch(writer)
    return erasing.scrub_table(corpus, state.bucket) if task == _SCRUB else 0


@kernel
def _record_at(state: _Editing, number: int) -> Record:
    record: Record = struct_at(Record, state.records + number * _RECORD_BYTES)
    return record


@kernel
def _namespace_at(state: _Editing, number: int) -> Namespace:
    namespace: Namespace = struct_at(Namespace, state.namespaces + number * _NAMESPACE_BYTES)
    return namespace


@kernel
def _outcome_at(state: _Editing, number: int) -> _Outcome:
    outcome: _Outcome = struct_at(_Outcome, state.outcomes + number * _OUTCOME_BYTES)
    return outcome


@kernel
def _has_room_to_pin(writer: Writer, namespace: Namespace, record: Record) -> bool:
    corpus = writer.corpus
    refresh(corpus)
    blocks = header_of(corpus).pinned_blocks + record.length // _BLOCK_VALUES
    has_room = blocks < corpus.block_count * _PINNED_PERCENT_LOADED_MAX // 100
    return has_room or headers.find_header(corpus, namespace, record.id) != 0
