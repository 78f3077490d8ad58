"""Copy responses out of the ring a batch at a time, while others go on writing and sweeping."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.store import headers, layout
from ngramd.daemon.corpus.store.batch import RECORD, RECORDS_AT_ONCE, TOKENS_AT_ONCE, Batch, Record
from ngramd.daemon.corpus.store.blocks import (
    BLANK,
    NO_VALUE,
    first_block_of,
    has_key,
    holds,
    is_first,
    is_in_use,
    linked_block,
    look_at,
    next_position,
    refresh,
)
from ngramd.daemon.corpus.store.shares import Account, account_of
from ngramd.shm.limits import HISTORY_LEN_MAX
from ngramd.shm.namespaces import KEY_WORDS, NAMESPACE_WORDS_MAX, Namespace, namespace_words
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.memory import Span, struct_at, words
from ngramd.shm.native.structs import Int32, Struct, struct

_RECORDS_MAX: Final = RECORDS_AT_ONCE + 256  # The last chain is read whole.
_TOKENS_MAX: Final = TOKENS_AT_ONCE + HISTORY_LEN_MAX + 1024
_LAPS_MAX: Final = 3


@struct
class Place(Struct):
    """Where a record came from."""

    key: Annotated[list[Int32], KEY_WORDS]
    name_start: Int32  # In the reading's `names`.
    head: int
    blocks: int  # Of its chain, if it is the first there.
    evicted: int  # Of its namespace.


@struct
class _Reading(Struct):
    corpus: layout.CorpusView
    namespace: Namespace  # The key of the chain in hand.
    next: int  # A block, or a journal entry's address.
    stop: int
    skipped_block: int
    skips_shared: bool
    is_overtaken: bool
    count: int
    token_count: int
    name_start: int
    name_count: int
    evicted: int
    tokens: Span
    names: Span
    records: int  # Addresses.
    places: int


PLACE: Final = np.dtype(Place)
_RECORD_BYTES, _PLACE_BYTES, _ENTRY_BYTES = map(ctypes.sizeof, (Record, Place, layout.JournalEntry))


class Found(NamedTuple):
    batch: Batch
    places: NDArray[Any]  # For each record.

    def only(self, is_chosen: NDArray[np.bool_]) -> "Found":
        return Found(self.batch.only(is_chosen), self.places[is_chosen])


class Reader:
    """Its buffers take memory only as far as they are filled."""

    def __init__(self, corpus: layout.CorpusMemory) -> None:
        self._corpus = corpus
        self._records, self._places = np.zeros(_RECORDS_MAX, RECORD), np.zeros(_RECORDS_MAX, PLACE)
        self._tokens = np.empty(_TOKENS_MAX, np.int32)
        self._names = np.empty(_RECORDS_MAX * NAMESPACE_WORDS_MAX, np.int32)

    def scan(self, skips_shared: bool = False) -> Iterator[Found]:
        """Yield each response once, oldest first. If writers lap us, a kept one may come twice.

        With `skips_shared`, those that the fleet's log has had are left out, unless pinned.
        """
        header, reading = self._corpus.header, self._new_reading()
        reading.skips_shared = skips_shared
        reading.corpus.sees_swept = True  # So a block that moves meanwhile is read where it was.
        for _ in range(_LAPS_MAX):
            reading.next, reading.is_overtaken = 0, False
            while reading.next != header.blocks_swept:
                reading.next, reading.stop = header.blocks_swept, header.blocks_taken
                reading.skipped_block = header.moving_to * (header.moving_from == reading.next)
            yield from self._read(compile_readers()[0], reading)
            if not reading.is_overtaken:
                return

    def follow(self, entries: NDArray[Any]) -> Iterator[Found]:
        """For journal entries: each response's tokens from there on, or all if it has finished."""
        reading = self._new_reading()
        reading.next, reading.stop = entries.ctypes.data, entries.ctypes.data + entries.nbytes
        yield from self._read(compile_readers()[1], reading)

    def _new_reading(self) -> _Reading:
        return _Reading(
            self._corpus.view(),
            tokens=Span(self._tokens.ctypes.data, len(self._tokens)),
            names=Span(self._names.ctypes.data, len(self._names)),
            records=self._records.ctypes.data,
            places=self._places.ctypes.data,
        )

    def _read(self, fill: Callable[[int], None], reading: _Reading) -> Iterator[Found]:
        while reading.next < reading.stop and not reading.is_overtaken:
            reading.count = reading.token_count = reading.name_count = 0
            fill(ctypes.addressof(reading))
            if reading.count:
                records, places = self._records[: reading.count], self._places[: reading.count]
                keys = np.ascontiguousarray(places["key"]).view(f"V{4 * KEY_WORDS}").ravel()
                _, firsts, records["namespace"] = np.unique(keys, True, True)
                names = [self._name_at(place) for place in places[firsts]]
                batch = Batch(names, records, self._tokens[: reading.token_count])
                yield Found(batch, places).only(batch.by_namespace(bool))

    def _name_at(self, place: Any) -> str:
        """Empty unless it is whole, and gives the key."""
        size_bytes, *_ = text = self._names[place["name_start"] :][:NAMESPACE_WORDS_MAX]
        name = text[1:].tobytes()[:size_bytes].decode(errors="replace")
        return name if list(namespace_words(name)[:KEY_WORDS]) == place["key"].tolist() else ""


def compile_readers() -> tuple[Callable[[int], None], Callable[[int], None]]:
    return compile_entry(_read_chains, nogil=True), compile_entry(_read_chunks, nogil=True)


def _read_chains(address: int) -> None:
    reading = struct_at(_Reading, address)
    corpus = reading.corpus
    while reading.next < reading.stop and _has_room(reading):
        block, count, token_count = reading.next, reading.count, reading.token_count
        refresh(corpus)
        if block != reading.skipped_block and is_first(corpus, block) and is_in_use(corpus, block):
            _read_chain(reading, block)
            refresh(corpus)
        if not holds(corpus, block):
            reading.count, reading.token_count, reading.is_overtaken = count, token_count, True
            return
        reading.next += 1


def _read_chunks(address: int) -> None:
    reading = struct_at(_Reading, address)
    corpus = reading.corpus
    while reading.next < reading.stop and _has_room(reading):
        entry = struct_at(layout.JournalEntry, reading.next)
        reading.next += _ENTRY_BYTES
        refresh(corpus)
        block = first_block_of(corpus, entry.head >> layout.BLOCK_SHIFT)
        if block and headers.is_live(corpus, entry.head):
            _read_name(reading, block)
            _read_response(reading, entry.head, entry.after, entry.offset)


@kernel
def _has_room(reading: _Reading) -> bool:
    return reading.count < RECORDS_AT_ONCE and reading.token_count < TOKENS_AT_ONCE


@kernel
def _read_chain(reading: _Reading, block: int) -> None:
    corpus, first = reading.corpus, reading.count
    position = _read_name(reading, block)
    while reading.count < _RECORDS_MAX:
        kind, _ = look_at(corpus, position)
        if kind == BLANK:
            break
        if (
            kind == layout.HEAD
            and headers.is_live(corpus, position)
            and not _is_skipped(reading, position)
        ):
            position = _read_response(reading, position, 0, 0)
        else:
            position = next_position(corpus, position)
    if reading.count == first:
        reading.name_count = reading.name_start
    while block and reading.count > first:
        struct_at(Place, reading.places + first * _PLACE_BYTES).blocks += 1
        block = linked_block(corpus, block, layout.TO_NEXT)


@kernel
def _is_skipped(reading: _Reading, head: int) -> bool:
    return (
        reading.skips_shared
        and headers.marks_at(reading.corpus, head) & (headers.SHARED | headers.IS_PINNED)
        == headers.SHARED
    )


@kernel
def _read_name(reading: _Reading, block: int) -> int:
    """Return the position after it."""
    account = account_of(reading.corpus, block, reading.namespace)
    is_own = account != 0 and struct_at(Account, account).tenant != 0
    reading.evicted = struct_at(Account, account).evicted if is_own else 0
    position, reading.name_start = (
        (block << layout.BLOCK_SHIFT) + layout.FIRST_VALUE,
        reading.name_count,
    )
    for _ in range(NAMESPACE_WORDS_MAX):
        kind, value = look_at(reading.corpus, position)
        if kind != layout.NOTE:
            break
        words(reading.names)[reading.name_count] = value
        reading.name_count += 1
        position = next_position(reading.corpus, position)
    return position


@kernel
def _read_response(reading: _Reading, head: int, after: int, offset: int) -> int:
    """From its start, unless it is open and `after` is in place. Return the position after it."""
    corpus, start = reading.corpus, reading.token_count
    record = struct_at(Record, reading.records + reading.count * _RECORD_BYTES)
    record.marks = headers.marks_at(
        corpus, head
    )  # First: if it has finished, all its tokens are there.
    block = after >> layout.BLOCK_SHIFT
    is_in_place = is_in_use(corpus, block) and has_key(corpus, reading.namespace, block)
    if record.marks & headers.FINISHED or not is_in_place:
        after, offset = head + headers.HEADER_CELLS - 1, 0
    position = next_position(corpus, after)
    while reading.token_count < _TOKENS_MAX:
        kind, token = look_at(corpus, position)
        if kind != layout.TOKEN or token == NO_VALUE:
            break
        words(reading.tokens)[reading.token_count] = token
        reading.token_count += 1
        position = next_position(corpus, position)
    record.id, record.began_ms = headers.id_at(corpus, head), headers.began_ms_at(corpus, head)
    record.offset, record.length = offset, reading.token_count - start
    place = struct_at(Place, reading.places + reading.count * _PLACE_BYTES)
    for index in range(KEY_WORDS):
        place.key[index] = reading.namespace.words[index]
    place.name_start, place.head, place.evicted = reading.name_start, head, reading.evicted
    place.blocks = 0
    if headers.is_live(corpus, head):
        reading.count += 1
    else:  # It was dropped or erased meanwhile.
        reading.token_count = start
    return position
