"""Read and write the cells and links of the corpus's blocks, in compiled code.

A position is a block's number times BLOCK_CELLS, plus a cell. 0 is no position, and no block.
"""

from typing import Final

import numpy as np

from ngramd.daemon.corpus.store.layout import (
    BLOCK_BYTES,
    BLOCK_CELLS,
    BLOCK_SHIFT,
    CELL_BYTES,
    FIRST_VALUE,
    HEAD,
    NOTE,
    ORDINAL,
    TO_NEXT,
    TO_PREVIOUS,
    TOKEN,
    Block,
    Cell,
    CorpusHeader,
    CorpusView,
)
from ngramd.shm.namespaces import KEY_WORDS, Namespace
from ngramd.shm.native.arithmetic import LOW_32_BITS
from ngramd.shm.native.atomics import add, load_acquire, replace, store_release
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import struct_at

NO_VALUE: Final = -1
BLANK: Final = -1  # The kind of a cell that was not written for its block.
CELL_MASK: Final = BLOCK_CELLS - 1


@kernel
def header_of(corpus: CorpusView) -> CorpusHeader:
    header: CorpusHeader = struct_at(CorpusHeader, corpus.header)
    return header


@kernel
def refresh(corpus: CorpusView) -> None:
    """Learn of the blocks that were taken and swept since the last look."""
    swept = 0 if corpus.sees_swept else load_acquire(header_of(corpus), "blocks_swept")
    corpus.block_limit = load_acquire(header_of(corpus), "blocks_taken")
    corpus.block_floor = max(swept, corpus.block_limit - corpus.block_count)
    if corpus.block_limit - corpus.lap_start >= corpus.block_count:
        corpus.lap_start = corpus.block_limit - corpus.block_limit % corpus.block_count


@kernel
def holds(corpus: CorpusView, block: int) -> bool:
    return corpus.block_floor <= block < corpus.block_limit


@kernel
def take_block(corpus: CorpusView) -> int:
    block: int = add(header_of(corpus), "blocks_taken", 1)
    refresh(corpus)
    return block


@kernel
def cell_address(corpus: CorpusView, position: int) -> int:
    """Only for a block that the ring `holds`."""
    return _block_address(corpus, position >> BLOCK_SHIFT) + (position & CELL_MASK) * CELL_BYTES


@kernel
def whole_position(corpus: CorpusView, low_bits: int) -> int:
    """The latest position that has these low 32 bits."""
    limit = corpus.block_limit << BLOCK_SHIFT
    return limit - ((limit - low_bits) & LOW_32_BITS)


@inlined_kernel
def read_token(corpus: CorpusView, namespace: Namespace, position: int) -> int:
    """Negative unless the position holds a token of this namespace."""
    block = position >> BLOCK_SHIFT
    if not holds(corpus, block) or position & CELL_MASK < FIRST_VALUE:
        return NO_VALUE
    if not has_key(corpus, namespace, block):
        return NO_VALUE
    return read(corpus, block, position & CELL_MASK, TOKEN)


@kernel
def next_position(corpus: CorpusView, position: int) -> int:
    if position & CELL_MASK < CELL_MASK:
        return position + 1
    block = linked_block(corpus, position >> BLOCK_SHIFT, TO_NEXT)
    return (block << BLOCK_SHIFT) + FIRST_VALUE if block else 0


@kernel
def previous_position(corpus: CorpusView, position: int) -> int:
    if position & CELL_MASK > FIRST_VALUE:
        return position - 1
    block = linked_block(corpus, position >> BLOCK_SHIFT, TO_PREVIOUS)
    return (block << BLOCK_SHIFT) + CELL_MASK if block else 0


@kernel
def linked_block(corpus: CorpusView, block: int, link: int) -> int:
    """Or 0."""
    if not holds(corpus, block):
        return 0
    bits = load_acquire(cell_of(corpus, block, link), "bits")
    other = block + value_of(bits - block)
    return other if bits == stamp(block, TOKEN, bits) and holds(corpus, other) else 0


@kernel
def is_first(corpus: CorpusView, block: int) -> bool:
    """Of its chain."""
    return holds(corpus, block) and read(corpus, block, TO_PREVIOUS, NOTE) == 0


@kernel
def first_block_of(corpus: CorpusView, block: int) -> int:
    """Of its chain, or 0."""
    while block and not is_first(corpus, block):
        block = linked_block(corpus, block, TO_PREVIOUS)
    return block


@kernel
def is_in_use(corpus: CorpusView, block: int) -> bool:
    return holds(corpus, block) and read(corpus, block, ORDINAL, TOKEN) != NO_VALUE


@kernel
def has_key(corpus: CorpusView, namespace: Namespace, block: int) -> bool:
    cells = struct_at(Block, _block_address(corpus, block)).cells
    differences = 0
    for index in range(KEY_WORDS):
        expected = stamp(block, TOKEN, namespace.words[index])
        differences |= load_acquire(cells[index], "bits") ^ expected
    return differences == 0


@kernel
def read_key(corpus: CorpusView, block: int, namespace: Namespace) -> None:
    for index in range(KEY_WORDS):
        namespace.words[index] = read(corpus, block, index, TOKEN)


@kernel
def read(corpus: CorpusView, block: int, cell: int, kind: int) -> int:
    """NO_VALUE unless the cell is of this kind. Only for a block that the ring `holds`."""
    bits = load_acquire(cell_of(corpus, block, cell), "bits")
    return value_of(bits) if bits == stamp(block, kind, bits) else NO_VALUE


@kernel
def look_at(corpus: CorpusView, position: int) -> tuple[int, int]:
    """The kind and the value of any position's cell."""
    block = position >> BLOCK_SHIFT
    if not holds(corpus, block):
        return BLANK, NO_VALUE
    bits = load_acquire(cell_of(corpus, block, position & CELL_MASK), "bits")
    kind = (bits >> 32 ^ block) & LOW_32_BITS
    return (kind, value_of(bits)) if kind in (TOKEN, HEAD, NOTE) else (BLANK, NO_VALUE)


@kernel
def write(corpus: CorpusView, block: int, cell: int, kind: int, value: int) -> None:
    if holds(corpus, block):
        store_release(cell_of(corpus, block, cell), "bits", stamp(block, kind, value))


@kernel
def link_on(corpus: CorpusView, block: int, following: int) -> bool:
    """False if the block has a next one already."""
    if not holds(corpus, block):
        return False
    cell = cell_of(corpus, block, TO_NEXT)
    bits = load_acquire(cell, "bits")
    is_free = bits != stamp(block, TOKEN, bits)
    return bool(is_free and replace(cell, "bits", bits, stamp(block, TOKEN, following)))


@kernel
def cell_of(corpus: CorpusView, block: int, cell: int) -> Cell:
    found: Cell = struct_at(Block, _block_address(corpus, block)).cells[np.uint64(cell)]
    return found


@kernel
def stamp(block: int, kind: int, value: int) -> int:
    return (block ^ kind) << 32 | value & LOW_32_BITS


@kernel
def value_of(bits: int) -> int:
    return int(np.int64(np.int32(bits)))


@kernel
def _block_address(corpus: CorpusView, block: int) -> int:
    place = block - corpus.lap_start
    return corpus.ring + (place + corpus.block_count if place < 0 else place) * BLOCK_BYTES
