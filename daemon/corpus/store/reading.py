"""Copy responses out of the ring a batch at a time, while others go on writing and sweeping."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.store import blocks, headers, layout
from ngramd.daemon.corpus.store.batch import RECORDS_AT_ONCE, TOKENS_AT_ONCE, Batch, Record
from ngramd.daemon.corpus.store.blocks import is_in_use, look_at, next_position, refresh
from ngramd.daemon.corpus.store.shares import Account, account_of
from ngramd.shm.limits import HISTORY_LEN_MAX
from ngramd.shm.namespaces import KEY_WORDS, NAMESPACE_WORDS_MAX, Namespace, namespace_words
from ngramd.shm.native.compiler import compile_entry, kernel
from ngramd.shm.native.memory import size_of, struct_at
from ngramd.shm.native.structs import Int32, Struct, allocate, struct

_RECORDS_MAX: Final = RECORDS_AT_ONCE + 256  # A batch's last chain is read whole, so may overshoot.
_TOKENS_MAX: Final = TOKENS_AT_ONCE + HISTORY_LEN_MAX + 1024
_LAPS_MAX: Final = 3


@struct
class _Origin(Struct):
    """An origin says where in the ring a record was read."""

    key: Annotated[list[Int32], KEY_WORDS]
    name_start: Int32  # An index into `_Reading.names`.
    header_position: int  # The position of the response's header.
    blocks: int  # The length of its chain, for the chain's first record, and otherwise 0.
    evicted: int  # How many of its namespace's responses were evicted.


@struct
class _Reading(Struct):
    corpus: layout.CorpusView
    namespace: Namespace  # The key of the chain that is being read.
    next: int  # A block, or a journal entry's address.
    stop: int
    duplicate_block: int  # The target of a move that was under way when the scan began, or 0.
    skips_shared: bool
    is_overtaken: bool  # Writers have overwritten the block that was to be read next.
    count: int
    token_count: int
    name_start: int
    name_count: int
    evicted: int
    records: Annotated[list[Record], _RECORDS_MAX]
    origins: Annotated[list[_Origin], _RECORDS_MAX]
    tokens: Annotated[list[Int32], _TOKENS_MAX]
    names: Annotated[list[Int32], _RECORDS_MAX * NAMESPACE_WORDS_MAX]


class Found(NamedTuple):
    batch: Batch
    origins: NDArray[Any]  # An `_Origin` for each record.

    def only(self, is_chosen: NDArray[np.bool_]) -> "Found":
        return Found(self.batch.only(is_chosen), self.origins[is_chosen])


class Reader:
    """Make one pass over the ring at a time. The buffers take memory only as they are filled."""

    def __init__(self, corpus: layout.CorpusMemory) -> None:
        self._control, self._reading = corpus.control, allocate(_Reading)
        self._reading.corpus = corpus.view()
        buffers = np.frombuffer(self._reading, np.dtype(_Reading))  # type: ignore[call-overload]
        self._records, self._origins = buffers["records"][0], buffers["origins"][0]
        self._tokens, self._names = buffers["tokens"][0], buffers["names"][0]

    def scan(self, skips_shared: bool = False) -> Iterator[Found]:
        """Yield each response once, oldest first. If writers lap us, a kept one may come twice.

        With `skips_shared`, those that the fleet's log has had are left out, unless pinned.
        """
        control, reading = self._control, self._reading
        reading.skips_shared = skips_shared
        reading.corpus.sees_swept = True  # A block that moves meanwhile is read where it was.
        for _ in range(_LAPS_MAX):
            reading.next, reading.is_overtaken = 0, False
            while reading.next != control.blocks_swept:
                reading.next, reading.stop = control.blocks_swept, control.blocks_taken
                reading.duplicate_block = control.moving_to * (control.moving_from == reading.next)
            yield from self._read(compile_readers()[0])
            if not reading.is_overtaken:
                return

    def follow(self, entries: NDArray[Any]) -> Iterator[Found]:
        """Yield each journal entry's response from that entry on, or whole if it has finished."""
        reading = self._reading
        reading.corpus.sees_swept = reading.is_overtaken = False
        reading.next, reading.stop = entries.ctypes.data, entries.ctypes.data + entries.nbytes
        yield from self._read(compile_readers()[1])

    def _read(self, fill: Callable[[int], None]) -> Iterator[Found]:
        reading = self._reading
        while reading.next < reading.stop and not reading.is_overtaken:
            reading.count = reading.token_count = reading.name_count = 0
            fill(ctypes.addressof(reading))
            if reading.count:
                records, origins = self._records[: reading.count], self._origins[: reading.count]
                keys = np.ascontiguousarray(origins["key"]).view(f"V{4 * KEY_WORDS}").ravel()
                _, firsts, records["namespace"] = np.unique(keys, True, True)
                names = [self._name_at(origin) for origin in origins[firsts]]
                batch = Batch(names, records, self._tokens[: reading.token_count])
                yield Found(batch, origins).only(batch.by_namespace(bool))

    def _name_at(self, origin: Any) -> str:
        """Return a record's namespace, or an empty string if the name does not match the key."""
        size_bytes, *_ = text = self._names[origin["name_start"] :][:NAMESPACE_WORDS_MAX]
        name = text[1:].tobytes()[:size_bytes].decode(errors="replace")
        return name if list(namespace_words(name)[:KEY_WORDS]) == origin["key"].tolist() else ""


def compile_readers() -> tuple[Callable[[int], None], Callable[[int], None]]:
    return compile_entry(_read_chains, nogil=True), compile_entry(_read_chunks, nogil=True)


def _read_chains(address: int) -> None:
    reading = struct_at(_Reading, address)
    corpus = reading.corpus
    while reading.next < reading.stop and _has_room(reading):
        block, count, token_count = reading.next, reading.count, reading.token_count
        refresh(corpus)
        is_start = block != reading.duplicate_block and blocks.starts_chain(corpus, block)
        if is_start and is_in_use(corpus, block):
            _read_chain(reading, block)
            refresh(corpus)
        if not blocks.holds(corpus, block):
            reading.count, reading.token_count, reading.is_overtaken = count, token_count, True
            return
        reading.next += 1


def _read_chunks(address: int) -> None:
    reading = struct_at(_Reading, address)
    corpus = reading.corpus
    while reading.next < reading.stop and _has_room(reading):
        entry = struct_at(layout.JournalEntry, reading.next)
        reading.next += size_of(layout.JournalEntry)
        refresh(corpus)
        block = blocks.first_block_of(corpus, entry.header_position >> layout.BLOCK_SHIFT)
        if block and headers.is_live(corpus, entry.header_position):
            _read_name(reading, block)
            _read_response(reading, entry.header_position, entry.after, entry.offset)


@kernel
def _has_room(reading: _Reading) -> bool:
    return reading.count < RECORDS_AT_ONCE and reading.token_count < TOKENS_AT_ONCE


@kernel
def _read_chain(reading: _Reading, block: int) -> None:
    corpus, first = reading.corpus, reading.count
    position = _read_name(reading, block)
    while reading.count < _RECORDS_MAX:
        kind, _ = look_at(corpus, position)
        if kind == blocks.BLANK:
            break
        if kind == layout.HEADER and _is_wanted(reading, position):
            position = _read_response(reading, position, 0, 0)
        else:
            position = next_position(corpus, position)
    if reading.count == first:
        reading.name_count = reading.name_start
    while block and reading.count > first:
        reading.origins[first].blocks += 1
        block = blocks.linked_block(corpus, block, layout.TO_NEXT)


@kernel
def _is_wanted(reading: _Reading, header: int) -> bool:
    if not headers.is_live(reading.corpus, header):
        return False
    marks = headers.marks_at(reading.corpus, header) if reading.skips_shared else 0
    return marks & (headers.SHARED | headers.IS_PINNED) != headers.SHARED


@kernel
def _read_name(reading: _Reading, block: int) -> int:
    """Read the key and the name of a chain's namespace, and return the position after the name."""
    account = account_of(reading.corpus, block, reading.namespace)
    is_own = account != 0 and struct_at(Account, account).tenant != 0
    reading.evicted = struct_at(Account, account).evicted if is_own else 0
    reading.name_start = reading.name_count
    position = (block << layout.BLOCK_SHIFT) + layout.FIRST_VALUE
    for _ in range(NAMESPACE_WORDS_MAX):
        kind, value = look_at(reading.corpus, position)
        if kind != layout.META:
            break
        reading.names[reading.name_count] = value
        reading.name_count += 1
        position = next_position(reading.corpus, position)
    return position


@kernel
def _read_response(reading: _Reading, header: int, after: int, offset: int) -> int:
    """Copy a response, and return the position after it.

    If it is unfinished and `after` has not moved, only the tokens that follow `after` are copied.
    """
    corpus, start = reading.corpus, reading.token_count
    record = reading.records[reading.count]
    # Read the marks first: if they say that it has finished, all its tokens are there.
    record.marks = headers.marks_at(corpus, header)
    block = after >> layout.BLOCK_SHIFT
    is_unmoved = is_in_use(corpus, block) and blocks.has_key(corpus, reading.namespace, block)
    if record.marks & headers.FINISHED or not is_unmoved:
        after, offset = header + headers.HEADER_CELLS - 1, 0
    position = next_position(corpus, after)
    while reading.token_count < _TOKENS_MAX:
        token = blocks.read_any_token(corpus, position)
        if token == blocks.NO_VALUE:
            break
        reading.tokens[reading.token_count] = token
        reading.token_count += 1
        position = next_position(corpus, position)
    record.id, record.began_ms = headers.id_at(corpus, header), headers.began_ms_at(corpus, header)
    record.offset, record.length = offset, reading.token_count - start
    origin = reading.origins[reading.count]
    for index in range(KEY_WORDS):
        origin.key[index] = reading.namespace.words[index]
    origin.name_start, origin.header_position = reading.name_start, header
    origin.evicted, origin.blocks = reading.evicted, 0
    if headers.is_live(corpus, header):
        reading.count += 1
    else:  # It was dropped or erased meanwhile.
        reading.token_count = start
    return position
