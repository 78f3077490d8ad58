"""Read and write the cells and links of the corpus's blocks, in compiled code.

A position is a block's number times BLOCK_CELLS, plus a cell. 0 is no position, and no block.
"""

from typing import Final

import numpy as np

from ngramd.daemon.corpus.store import layout
from ngramd.shm.namespaces import KEY_WORDS, Namespace
from ngramd.shm.native.arithmetic import LOW_32_BITS
from ngramd.shm.native.atomics import add, load_acquire, replace, store_release
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import struct_at

NO_VALUE: Final = -1
BLANK: Final = -1  # The kind of a cell that was not written for its block.
CELL_MASK: Final = layout.BLOCK_CELLS - 1


@kernel
def header_of(corpus: layout.CorpusView) -> layout.CorpusHeader:
    header: layout.CorpusHeader = struct_at(layout.CorpusHeader, corpus.header)
    return header


@kernel
def refresh(corpus: layout.CorpusView) -> None:
    """Learn of the blocks that were taken and swept since the last look."""
    swept = 0 if corpus.sees_swept else load_acquire(header_of(corpus), "blocks_swept")
    corpus.block_limit = load_acquire(header_of(corpus), "blocks_taken")
    corpus.block_floor = max(swept, corpus.block_limit - corpus.block_count)
    if corpus.block_limit - corpus.lap_start >= corpus.block_count:
        corpus.lap_start = corpus.block_limit - corpus.block_limit % corpus.block_count


@kernel
def holds(corpus: layout.CorpusView, block: int) -> bool:
    return corpus.block_floor <= block < corpus.block_limit


@kernel
def take_block(corpus: layout.CorpusView) -> int:
    block: int = add(header_of(corpus), "blocks_taken", 1)
    refresh(corpus)
    return block


@kernel
def cell_address(corpus: layout.CorpusView, position: int) -> int:
    """Only for a block that the ring `holds`."""
    return (
        _block_address(corpus, position >> layout.BLOCK_SHIFT)
        + (position & CELL_MASK) * layout.CELL_BYTES
    )


@kernel
def whole_position(corpus: layout.CorpusView, low_bits: int) -> int:
    """The latest position that has these low 32 bits."""
    limit = corpus.block_limit << layout.BLOCK_SHIFT
    return limit - ((limit - low_bits) & LOW_32_BITS)


@inlined_kernel
def read_token(corpus: layout.CorpusView, namespace: Namespace, position: int) -> int:
    """Negative unless the position holds a token of this namespace."""
    block = position >> layout.BLOCK_SHIFT
    if not holds(corpus, block) or position & CELL_MASK < layout.FIRST_VALUE:
        return NO_VALUE
    if not has_key(corpus, namespace, block):
        return NO_VALUE
    return read(corpus, block, position & CELL_MASK, layout.TOKEN)


@kernel
def next_position(corpus: layout.CorpusView, position: int) -> int:
    if position & CELL_MASK < CELL_MASK:
        return position + 1
    block = linked_block(corpus, position >> layout.BLOCK_SHIFT, layout.TO_NEXT)
    return (block << layout.BLOCK_SHIFT) + layout.FIRST_VALUE if block else 0


@kernel
def previous_position(corpus: layout.CorpusView, position: int) -> int:
    if position & CELL_MASK > layout.FIRST_VALUE:
        return position - 1
    block = linked_block(corpus, position >> layout.BLOCK_SHIFT, layout.TO_PREVIOUS)
    return (block << layout.BLOCK_SHIFT) + CELL_MASK if block else 0


@kernel
def linked_block(corpus: layout.CorpusView, block: int, link: int) -> int:
    """Or 0."""
    if not holds(corpus, block):
        return 0
    bits = load_acquire(cell_of(corpus, block, link), "bits")
    other = block + value_of(bits - block)
    return other if bits == stamp(block, layout.TOKEN, bits) and holds(corpus, other) else 0


@kernel
def is_first(corpus: layout.CorpusView, block: int) -> bool:
    """Of its chain."""
    return holds(corpus, block) and read(corpus, block, layout.TO_PREVIOUS, layout.NOTE) == 0


@kernel
def first_block_of(corpus: layout.CorpusView, block: int) -> int:
    """Of its chain, or 0."""
    while block and not is_first(corpus, block):
        block = linked_block(corpus, block, layout.TO_PREVIOUS)
    return block


@kernel
def is_in_use(corpus: layout.CorpusView, block: int) -> bool:
    return holds(corpus, block) and read(corpus, block, layout.ORDINAL, layout.TOKEN) != NO_VALUE


@kernel
def has_key(corpus: layout.CorpusView, namespace: Namespace, block: int) -> bool:
    cells = struct_at(layout.Block, _block_address(corpus, block)).cells
    differences = 0
    for index in range(KEY_WORDS):
        expected = stamp(block, layout.TOKEN, namespace.words[index])
        differences |= load_acquire(cells[index], "bits") ^ expected
    return differences == 0


@kernel
def read_key(corpus: layout.CorpusView, block: int, namespace: Namespace) -> None:
    for index in range(KEY_WORDS):
        namespace.words[index] = read(corpus, block, index, layout.TOKEN)


@kernel
def read(corpus: layout.CorpusView, block: int, cell: int, kind: int) -> int:
    """NO_VALUE unless the cell is of this kind. Only for a block that the ring `holds`."""
    bits = load_acquire(cell_of(corpus, block, cell), "bits")
    return value_of(bits) if bits == stamp(block, kind, bits) else NO_VALUE


@kernel
def look_at(corpus: layout.CorpusView, position: int) -> tuple[int, int]:
    """The kind and the value of any position's cell."""
    block = position >> layout.BLOCK_SHIFT
    if not holds(corpus, block):
        return BLANK, NO_VALUE
    bits = load_acquire(cell_of(corpus, block, position & CELL_MASK), "bits")
    kind = (bits >> 32 ^ block) & LOW_32_BITS
    return (
        (kind, value_of(bits))
        if kind in (layout.TOKEN, layout.HEAD, layout.NOTE)
        else (BLANK, NO_VALUE)
    )


@kernel
def write(corpus: layout.CorpusView, block: int, cell: int, kind: int, value: int) -> None:
    if holds(corpus, block):
        store_release(cell_of(corpus, block, cell), "bits", stamp(block, kind, value))


@kernel
def link_on(corpus: layout.CorpusView, block: int, following: int) -> bool:
    """False if the block has a next one already."""
    if not holds(corpus, block):
        return False
    cell = cell_of(corpus, block, layout.TO_NEXT)
    bits = load_acquire(cell, "bits")
    is_free = bits != stamp(block, layout.TOKEN, bits)
    return bool(is_free and replace(cell, "bits", bits, stamp(block, layout.TOKEN, following)))


@kernel
def cell_of(corpus: layout.CorpusView, block: int, cell: int) -> layout.Cell:
    found: layout.Cell = struct_at(layout.Block, _block_address(corpus, block)).cells[
        np.uint64(cell)
    ]
    return found


@kernel
def stamp(block: int, kind: int, value: int) -> int:
    return (block ^ kind) << 32 | value & LOW_32_BITS


@kernel
def value_of(bits: int) -> int:
    return int(np.int64(np.int32(bits)))


@kernel
def _block_address(corpus: layout.CorpusView, block: int) -> int:
    place = block - corpus.lap_start
    return corpus.ring + (place + corpus.block_count if place < 0 else place) * layout.BLOCK_BYTES
