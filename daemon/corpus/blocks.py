"""Read and write the corpus's blocks, in compiled code.

A position is a block's number times BLOCK_CELLS, plus a cell. 0 is no position.
"""

from typing import Final

import numpy as np

from ngramd.daemon.corpus.layout import (
    BLOCK_BYTES,
    BLOCK_CELLS,
    BLOCK_SHIFT,
    CELL_BYTES,
    FIRST_VALUE,
    TO_FIRST,
    TO_NEXT,
    TO_PREVIOUS,
    TOKENS_FOLLOW,
    Block,
    CorpusHeader,
    CorpusView,
)
from ngramd.shm.namespaces import KEY_WORDS, Namespace
from ngramd.shm.native.arithmetic import LOW_32_BITS
from ngramd.shm.native.atomics import increment, load_acquire, store_release
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import struct_at
from ngramd.shm.native.structs import Struct, struct

NO_VALUE: Final = -1
CELL_MASK: Final = BLOCK_CELLS - 1


@struct
class Response(Struct):
    """Its writer's place in a response. One with no first block has not begun."""

    first_block: int
    last_position: int
    length: int  # In tokens.


@kernel
def refresh(corpus: CorpusView) -> None:
    """Learn of the blocks that were taken since the last look."""
    corpus.block_limit = load_acquire(struct_at(CorpusHeader, corpus.header), "blocks_taken")
    if corpus.block_limit - corpus.lap_start >= corpus.block_count:
        corpus.lap_start = corpus.block_limit - corpus.block_limit % corpus.block_count


@kernel
def holds(corpus: CorpusView, block: int) -> bool:
    return corpus.block_limit - corpus.block_count <= block < corpus.block_limit


@kernel
def cell_address(corpus: CorpusView, position: int) -> int:
    """Only for a block that the ring `holds`."""
    return _block_address(corpus, position >> BLOCK_SHIFT) + (position & CELL_MASK) * CELL_BYTES


@inlined_kernel
def read_token(corpus: CorpusView, namespace: Namespace, position: int) -> int:
    """Negative unless the position holds a token of this namespace."""
    block = position >> BLOCK_SHIFT
    if not holds(corpus, block) or position & CELL_MASK < FIRST_VALUE:
        return NO_VALUE
    to_first = _read(corpus, block, TO_FIRST)
    if not (_has_key(corpus, namespace, block) and holds(corpus, block - to_first)):
        return NO_VALUE
    return _read(corpus, block, position & CELL_MASK)


@kernel
def next_position(corpus: CorpusView, position: int) -> int:
    if position & CELL_MASK < CELL_MASK:
        return position + 1
    block = position >> BLOCK_SHIFT
    distance = _read(corpus, block, TO_NEXT) if holds(corpus, block) else 0
    return ((block + distance) << BLOCK_SHIFT) + FIRST_VALUE if distance > 0 else 0


@kernel
def previous_block(corpus: CorpusView, block: int) -> int:
    """Or 0."""
    distance = _read(corpus, block, TO_PREVIOUS)
    return block - distance if distance > 0 and holds(corpus, block - distance) else 0


@kernel
def resume_response(corpus: CorpusView, namespace: Namespace, response: Response) -> None:
    """Call before writing. What comes after a forgotten or ageing start is a new response."""
    refresh(corpus)
    is_young = response.first_block >= corpus.block_limit - corpus.block_count // 2
    if is_young and _has_key(corpus, namespace, response.first_block):
        return
    response.first_block = response.last_position = response.length = 0
    for index in range(KEY_WORDS, namespace.size):
        write_value(corpus, namespace, response, namespace.words[index])
    write_value(corpus, namespace, response, TOKENS_FOLLOW)


@kernel
def write_value(corpus: CorpusView, namespace: Namespace, response: Response, value: int) -> None:
    if response.last_position == 0 or response.last_position & CELL_MASK == CELL_MASK:
        _take_block(corpus, namespace, response)
    else:
        response.last_position += 1
    _write(corpus, response.last_position >> BLOCK_SHIFT, response.last_position & CELL_MASK, value)


@kernel
def _take_block(corpus: CorpusView, namespace: Namespace, response: Response) -> None:
    block = increment(struct_at(CorpusHeader, corpus.header), "blocks_taken")
    refresh(corpus)
    previous = response.last_position >> BLOCK_SHIFT or block
    response.first_block = response.first_block or block
    response.last_position = (block << BLOCK_SHIFT) + FIRST_VALUE
    for index in range(KEY_WORDS):
        _write(corpus, block, index, namespace.words[index])
    _write(corpus, block, TO_FIRST, block - response.first_block)
    _write(corpus, block, TO_PREVIOUS, block - previous)
    _write(corpus, previous, TO_NEXT, block - previous)


@kernel
def _has_key(corpus: CorpusView, namespace: Namespace, block: int) -> bool:
    cells = struct_at(Block, _block_address(corpus, block)).cells
    differences = 0
    for index in range(KEY_WORDS):
        differences |= load_acquire(cells[index], "bits") ^ _stamp(block, namespace.words[index])
    return differences == 0


@kernel
def _read(corpus: CorpusView, block: int, cell: int) -> int:
    bits = load_acquire(struct_at(Block, _block_address(corpus, block)).cells[cell], "bits")
    return int(np.int64(np.int32(bits))) if bits == _stamp(block, bits) else NO_VALUE


@kernel
def _write(corpus: CorpusView, block: int, cell: int, value: int) -> None:
    if holds(corpus, block):
        target = struct_at(Block, _block_address(corpus, block)).cells[cell]
        store_release(target, "bits", _stamp(block, value))


@kernel
def _stamp(block: int, value: int) -> int:
    return block << 32 | value & LOW_32_BITS


@kernel
def _block_address(corpus: CorpusView, block: int) -> int:
    place = block - corpus.lap_start
    return corpus.ring + (place + corpus.block_count if place < 0 else place) * BLOCK_BYTES
