"""The cells that begin a response, and the directory that finds them by the response's id.

A head lies within one block. Its values are below -1, so no context matches across it.
"""

from typing import Final

import numpy as np

from ngramd.daemon.corpus.store import blocks
from ngramd.daemon.corpus.store.layout import BLOCK_SHIFT, HEAD, NOTE, CorpusView
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.arithmetic import MULTIPLIER, add_multiply, scale_hash
from ngramd.shm.native.atomics import replace
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import prefetch, read_at, struct_at
from ngramd.shm.native.structs import WORD_BYTES, Int32, Struct, struct
from ngramd.shm.wire.records import HALF_BITS, HALF_MASK

# A response's marks.
FINISHED: Final = 1
IS_PINNED: Final = 2
SHARED: Final = 4  # The fleet's log has had all of it, or it came from there.
ERASED: Final = 8

HEADER_CELLS: Final = 4  # The halves of the id, the time's low half, and the rest with the marks.
_LAST: Final = HEADER_CELLS - 1
_MARK_BITS: Final = 4
_LINE_WORDS: Final = 16  # An id has two lines of the directory to choose from.


@struct
class _Listing(Struct):
    position: Int32  # Its low bits.


@kernel
def write_header(
    corpus: CorpusView, head: int, response_id: int, began_ms: int, marks: int
) -> None:
    _write(corpus, head + _LAST, NOTE, began_ms >> HALF_BITS << _MARK_BITS | marks)
    _write(corpus, head + 2, NOTE, began_ms & HALF_MASK)
    _write(corpus, head + 1, NOTE, response_id >> HALF_BITS)
    _write(corpus, head, HEAD, response_id & HALF_MASK)  # Last: a reader stops at a blank cell.


@kernel
def id_at(corpus: CorpusView, head: int) -> int:
    """Negative if there is no head."""
    return _read(corpus, head + 1, NOTE) << HALF_BITS | _read(corpus, head, HEAD)


@kernel
def began_ms_at(corpus: CorpusView, head: int) -> int:
    high = _read(corpus, head + _LAST, NOTE) >> _MARK_BITS
    return high << HALF_BITS | _read(corpus, head + 2, NOTE)


@kernel
def marks_at(corpus: CorpusView, head: int) -> int:
    """With ERASED if there is no head."""
    return _read(corpus, head + _LAST, NOTE) & (1 << _MARK_BITS) - 1


@kernel
def is_live(corpus: CorpusView, head: int) -> bool:
    return blocks.is_in_use(corpus, head >> BLOCK_SHIFT) and not marks_at(corpus, head) & ERASED


@kernel
def add_mark(corpus: CorpusView, head: int, mark: int, cleared: int) -> bool:
    """False if the response had it already, or is gone."""
    block, cell = head >> BLOCK_SHIFT, (head + _LAST) & blocks.CELL_MASK
    while blocks.holds(corpus, block):
        state = _read(corpus, head + _LAST, NOTE)
        if state & (mark | ERASED):
            break
        changed = blocks.stamp(block, NOTE, _flip(state & ~cleared | mark))
        if replace(
            blocks.cell_of(corpus, block, cell),
            "bits",
            blocks.stamp(block, NOTE, _flip(state)),
            changed,
        ):
            return True
    return False


@kernel
def find_header(corpus: CorpusView, namespace: Namespace, response_id: int) -> int:
    """Or 0."""
    prefetch(_line(corpus, response_id, 1))
    for choice in range(2):
        line = _line(corpus, response_id, choice)
        for address in range(line, line + _LINE_WORDS * WORD_BYTES, WORD_BYTES):
            head = _listed_head(corpus, address)
            is_same = head != 0 and id_at(corpus, head) == response_id
            if (
                is_same
                and blocks.has_key(corpus, namespace, head >> BLOCK_SHIFT)
                and is_live(corpus, head)
            ):
                return head
    return 0


@kernel
def list_header(corpus: CorpusView, head: int, former_head: int) -> None:
    """In place of its former position, or in the emptier line, or else in place of the oldest."""
    response_id, target, best_room, oldest = id_at(corpus, head), 0, 0, head + 1
    for choice in range(2):
        line, room, free = _line(corpus, response_id, choice), 0, 0
        for address in range(line, line + _LINE_WORDS * WORD_BYTES, WORD_BYTES):
            listed = _listed_head(corpus, address)
            if listed == 0:
                room, free = room + 1, address
            elif listed in (head, former_head):
                struct_at(_Listing, address).position = head
                return
            elif listed < oldest and best_room == 0:
                oldest, target = listed, address
        if room > best_room:
            best_room, target = room, free
    if target:
        struct_at(_Listing, target).position = head


@kernel
def _listed_head(corpus: CorpusView, address: int) -> int:
    low_bits = read_at(np.int32, address)
    head = blocks.whole_position(corpus, low_bits)
    return head if low_bits and blocks.holds(corpus, head >> BLOCK_SHIFT) else 0


@kernel
def _line(corpus: CorpusView, response_id: int, choice: int) -> int:
    hashed = add_multiply(response_id, 1, MULTIPLIER)
    hashed = add_multiply(hashed ^ hashed >> 32, choice, MULTIPLIER)
    number = scale_hash(hashed, corpus.directory_words // _LINE_WORDS)
    return corpus.directory + number * _LINE_WORDS * WORD_BYTES


@kernel
def _flip(number: int) -> int:
    """Between a half and its cell's value. It leaves -1, which is no value, as it is."""
    return -2 - number


@kernel
def _read(corpus: CorpusView, position: int, kind: int) -> int:
    return _flip(blocks.read(corpus, position >> BLOCK_SHIFT, position & blocks.CELL_MASK, kind))


@kernel
def _write(corpus: CorpusView, position: int, kind: int, half: int) -> None:
    blocks.write(corpus, position >> BLOCK_SHIFT, position & blocks.CELL_MASK, kind, _flip(half))
