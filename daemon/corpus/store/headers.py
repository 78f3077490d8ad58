"""Read and write a response's header, and keep the directory that finds it by the response's id.

A parameter named `header` is the position of a header's first cell. A header lies within one block.
Its values are stored below -1, so no context matches across it.
"""

from typing import Final

import numpy as np

from ngramd.daemon.corpus.store import blocks
from ngramd.daemon.corpus.store.layout import BLOCK_SHIFT, HEADER, META, CorpusView
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.arithmetic import MULTIPLIER, add_multiply, scale_hash
from ngramd.shm.native.atomics import replace
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import prefetch, read_at, struct_at
from ngramd.shm.native.structs import WORD_BYTES, Int32, Struct, struct
from ngramd.shm.wire.records import HALF_BITS, HALF_MASK

# A response's marks, which are bit flags.
FINISHED: Final = 1
IS_PINNED: Final = 2
SHARED: Final = 4  # The fleet's log has had all of it, or it came from there.
ERASED: Final = 8

HEADER_CELLS: Final = 4  # The id's halves, the time's low half, and its high half with the marks.
_LAST: Final = HEADER_CELLS - 1
_MARK_BITS: Final = 4
_LINE_BYTES: Final = 64  # An id has two cache lines of the directory to choose from.


@struct
class _DirectoryEntry(Struct):
    header: Int32  # Only the position's low bits are stored.


@kernel
def write_header(
    corpus: CorpusView, header: int, response_id: int, began_ms: int, marks: int
) -> None:
    time_and_marks = began_ms >> HALF_BITS << _MARK_BITS | marks
    blocks.write_at(corpus, header + _LAST, META, _flip(time_and_marks))
    blocks.write_at(corpus, header + 2, META, _flip(began_ms & HALF_MASK))
    blocks.write_at(corpus, header + 1, META, _flip(response_id >> HALF_BITS))
    # The first cell is written last, because a reader stops at a blank cell.
    blocks.write_at(corpus, header, HEADER, _flip(response_id & HALF_MASK))


@kernel
def id_at(corpus: CorpusView, header: int) -> int:
    """Return the response's id, or a negative number if there is no header at this position."""
    return _read(corpus, header + 1, META) << HALF_BITS | _read(corpus, header, HEADER)


@kernel
def began_ms_at(corpus: CorpusView, header: int) -> int:
    high = _read(corpus, header + _LAST, META) >> _MARK_BITS
    return high << HALF_BITS | _read(corpus, header + 2, META)


@kernel
def marks_at(corpus: CorpusView, header: int) -> int:
    """Return the response's marks, which include ERASED if there is no header at this position."""
    return _read(corpus, header + _LAST, META) & (1 << _MARK_BITS) - 1


@kernel
def is_live(corpus: CorpusView, header: int) -> bool:
    return blocks.is_in_use(corpus, header >> BLOCK_SHIFT) and not marks_at(corpus, header) & ERASED


@kernel
def add_mark(corpus: CorpusView, header: int, mark: int, cleared: int) -> bool:
    """Set a mark and clear others at once. Return False if it was set, or the response is gone."""
    block, cell = header >> BLOCK_SHIFT, (header + _LAST) & blocks.CELL_MASK
    while blocks.holds(corpus, block):
        state = _read(corpus, header + _LAST, META)
        if state & (mark | ERASED):
            break
        before = blocks.stamp(block, META, _flip(state))
        after = blocks.stamp(block, META, _flip(state & ~cleared | mark))
        if replace(blocks.cell_of(corpus, block, cell), "bits", before, after):
            return True
    return False


@kernel
def find_header(corpus: CorpusView, namespace: Namespace, response_id: int) -> int:
    """Return the position of a live response's header, or 0 if the directory has none."""
    prefetch(_line(corpus, response_id, 1))
    for choice in range(2):
        line = _line(corpus, response_id, choice)
        for address in range(line, line + _LINE_BYTES, WORD_BYTES):
            header = _read_entry(corpus, address)
            if header == 0 or id_at(corpus, header) != response_id:
                continue
            if blocks.has_key(corpus, namespace, header >> BLOCK_SHIFT) and is_live(corpus, header):
                return header
    return 0


@kernel
def add_to_directory(corpus: CorpusView, header: int, former_header: int) -> None:
    """Update the response's entry, or take a free one in the emptier line, or else the oldest."""
    response_id, target, best_room, oldest = id_at(corpus, header), 0, 0, header + 1
    for choice in range(2):
        line, room, free = _line(corpus, response_id, choice), 0, 0
        for address in range(line, line + _LINE_BYTES, WORD_BYTES):
            listed = _read_entry(corpus, address)
            if listed == 0:
                room, free = room + 1, address
            elif listed in (header, former_header):
                struct_at(_DirectoryEntry, address).header = header
                return
            elif listed < oldest and best_room == 0:
                oldest, target = listed, address
        if room > best_room:
            best_room, target = room, free
    if target:
        struct_at(_DirectoryEntry, target).header = header


@kernel
def _read_entry(corpus: CorpusView, address: int) -> int:
    low_bits = read_at(np.int32, address)
    header = blocks.whole_position(corpus, low_bits)
    return header if low_bits and blocks.holds(corpus, header >> BLOCK_SHIFT) else 0


@kernel
def _line(corpus: CorpusView, response_id: int, choice: int) -> int:
    hashed = add_multiply(response_id, 1, MULTIPLIER)
    hashed = add_multiply(hashed ^ hashed >> 32, choice, MULTIPLIER)
    return corpus.directory + scale_hash(hashed, corpus.directory_lines) * _LINE_BYTES


@kernel
def _flip(number: int) -> int:
    """Encode a header's field as a cell's value, or decode it. NO_VALUE stays as it is."""
    return -2 - number


@kernel
def _read(corpus: CorpusView, position: int, kind: int) -> int:
    return _flip(blocks.read(corpus, position >> BLOCK_SHIFT, position & blocks.CELL_MASK, kind))
