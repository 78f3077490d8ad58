"""Read and write the cells, links and ages of the ring's blocks, in compiled code.

A position is a block's number times BLOCK_CELLS, plus a cell. 0 is no position, and no block.
"""

from typing import Final

import numpy as np

from ngramd.daemon.corpus.store import layout
from ngramd.daemon.corpus.store.layout import BLOCK_SHIFT, FIRST_VALUE, TOKEN, Cell, CorpusView
from ngramd.shm.namespaces import KEY_WORDS, Namespace
from ngramd.shm.native.arithmetic import LOW_32_BITS
from ngramd.shm.native.atomics import add, exchange, load_acquire, replace, store_release
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import struct_at

NO_VALUE: Final = -1
BLANK: Final = -1  # The kind of a cell that was not written for its block.
CELL_MASK: Final = layout.BLOCK_CELLS - 1
_FLAGGED: Final = -1  # An age that is always due.


@kernel
def control_of(corpus: CorpusView) -> layout.CorpusControl:
    control: layout.CorpusControl = struct_at(layout.CorpusControl, corpus.control)
    return control


@kernel
def refresh(corpus: CorpusView) -> None:
    """Update the view with the blocks that were taken and swept since the last call."""
    swept = 0 if corpus.sees_swept else load_acquire(control_of(corpus), "blocks_swept")
    corpus.block_limit = load_acquire(control_of(corpus), "blocks_taken")
    corpus.oldest_block = max(swept, corpus.block_limit - corpus.block_count)
    if corpus.block_limit - corpus.lap_start >= corpus.block_count:
        corpus.lap_start = corpus.block_limit - corpus.block_limit % corpus.block_count


@kernel
def holds(corpus: CorpusView, block: int) -> bool:
    return corpus.oldest_block <= block < corpus.block_limit


@kernel
def take_block(corpus: CorpusView) -> int:
    block: int = add(control_of(corpus), "blocks_taken", 1)
    refresh(corpus)
    return block


@kernel
def cell_address(corpus: CorpusView, position: int) -> int:
    """Return the address of a position's cell. The ring must hold its block."""
    offset = (position & CELL_MASK) * layout.CELL_BYTES
    return _block_address(corpus, position >> BLOCK_SHIFT) + offset


@kernel
def whole_position(corpus: CorpusView, low_bits: int) -> int:
    """Return the latest position that has these low 32 bits."""
    limit = corpus.block_limit << BLOCK_SHIFT
    return limit - ((limit - low_bits) & LOW_32_BITS)


@inlined_kernel
def read_token(corpus: CorpusView, namespace: Namespace, position: int) -> int:
    """Return the token at a position, or a negative number if this namespace has none there."""
    block = position >> BLOCK_SHIFT
    if not holds(corpus, block) or position & CELL_MASK < FIRST_VALUE:
        return NO_VALUE
    if not has_key(corpus, namespace, block):
        return NO_VALUE
    return read(corpus, block, position & CELL_MASK, TOKEN)


@inlined_kernel
def read_any_token(corpus: CorpusView, position: int) -> int:
    """Return the token at a position, or NO_VALUE. This does not check its namespace."""
    kind, value = look_at(corpus, position)
    return value if kind == TOKEN else NO_VALUE


@kernel
def next_position(corpus: CorpusView, position: int) -> int:
    if position & CELL_MASK < CELL_MASK:
        return position + 1
    block = linked_block(corpus, position >> BLOCK_SHIFT, layout.TO_NEXT)
    return (block << BLOCK_SHIFT) + FIRST_VALUE if block else 0


@kernel
def previous_position(corpus: CorpusView, position: int) -> int:
    if position & CELL_MASK > FIRST_VALUE:
        return position - 1
    block = linked_block(corpus, position >> BLOCK_SHIFT, layout.TO_PREVIOUS)
    return (block << BLOCK_SHIFT) + CELL_MASK if block else 0


@kernel
def linked_block(corpus: CorpusView, block: int, link: int) -> int:
    """Return the block that TO_NEXT or TO_PREVIOUS leads to, or 0."""
    if not holds(corpus, block):
        return 0
    bits = load_acquire(cell_of(corpus, block, link), "bits")
    other = block + value_of(bits - block)
    return other if bits == stamp(block, TOKEN, bits) and holds(corpus, other) else 0


@kernel
def next_block(corpus: CorpusView, block: int) -> int:
    """Return the next block of the chain if it links back to this one, or else 0."""
    following = linked_block(corpus, block, layout.TO_NEXT)
    return following if linked_block(corpus, following, layout.TO_PREVIOUS) == block else 0


@kernel
def continues_chain(corpus: CorpusView, block: int) -> bool:
    """Return whether the block's previous one is in use, and links to it."""
    previous = linked_block(corpus, block, layout.TO_PREVIOUS)
    return is_in_use(corpus, previous) and linked_block(corpus, previous, layout.TO_NEXT) == block


@kernel
def starts_chain(corpus: CorpusView, block: int) -> bool:
    return holds(corpus, block) and read(corpus, block, layout.TO_PREVIOUS, layout.META) == 0


@kernel
def first_block_of(corpus: CorpusView, block: int) -> int:
    """Return the first block of this block's chain, or 0 if that is gone."""
    while block and not starts_chain(corpus, block):
        block = linked_block(corpus, block, layout.TO_PREVIOUS)
    return block


@kernel
def is_in_use(corpus: CorpusView, block: int) -> bool:
    return holds(corpus, block) and read(corpus, block, layout.ORDINAL, TOKEN) != NO_VALUE


@kernel
def has_key(corpus: CorpusView, namespace: Namespace, block: int) -> bool:
    cells = struct_at(layout.Block, _block_address(corpus, block)).cells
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
    """Return a cell's value, or NO_VALUE if it is of another kind. The ring must hold the block."""
    bits = load_acquire(cell_of(corpus, block, cell), "bits")
    return value_of(bits) if bits == stamp(block, kind, bits) else NO_VALUE


@kernel
def look_at(corpus: CorpusView, position: int) -> tuple[int, int]:
    """Return the kind and the value of a cell. Any position is safe."""
    block = position >> BLOCK_SHIFT
    if not holds(corpus, block):
        return BLANK, NO_VALUE
    bits = load_acquire(cell_of(corpus, block, position & CELL_MASK), "bits")
    kind = (bits >> 32 ^ block) & LOW_32_BITS
    is_written = kind in (TOKEN, layout.HEADER, layout.META)
    return (kind, value_of(bits)) if is_written else (BLANK, NO_VALUE)


@kernel
def write(corpus: CorpusView, block: int, cell: int, kind: int, value: int) -> None:
    if holds(corpus, block):
        store_release(cell_of(corpus, block, cell), "bits", stamp(block, kind, value))


@inlined_kernel
def write_at(corpus: CorpusView, position: int, kind: int, value: int) -> None:
    write(corpus, position >> BLOCK_SHIFT, position & CELL_MASK, kind, value)


@kernel
def try_link(corpus: CorpusView, block: int, following: int) -> bool:
    """Make `following` the block's next one, or return False if it has one already or is gone."""
    if not holds(corpus, block):
        return False
    cell = cell_of(corpus, block, layout.TO_NEXT)
    bits = load_acquire(cell, "bits")
    is_free = bits != stamp(block, TOKEN, bits)
    return bool(is_free and replace(cell, "bits", bits, stamp(block, TOKEN, following)))


@kernel
def cell_of(corpus: CorpusView, block: int, cell: int) -> Cell:
    found: Cell = struct_at(layout.Block, _block_address(corpus, block)).cells[np.uint64(cell)]
    return found


@kernel
def stamp(block: int, kind: int, value: int) -> int:
    return (block ^ kind) << 32 | value & LOW_32_BITS


@kernel
def value_of(bits: int) -> int:
    return int(np.int64(np.int32(bits)))


@kernel
def flag_block(corpus: CorpusView, block: int) -> None:
    """Have expiry visit the block. Call this after changing it.

    With a retention, each block has an age: when the oldest response with a header in it began.
    Writers only flag blocks, and expiry works out a block's age when it visits. So expiry reads the
    blocks that have changed or expired, and no others.
    """
    if control_of(corpus).ages:
        # Release, paired with the exchange in `clear_age`: the visit sees the change.
        store_release(_age_of(corpus, block), "bits", _FLAGGED)


@kernel
def clear_age(corpus: CorpusView, block: int) -> None:
    """Begin expiry's visit to a block. A change that the visit misses flags the block again."""
    exchange(_age_of(corpus, block), "bits", layout.NEVER_MS)


@kernel
def note_age(corpus: CorpusView, block: int, began_ms: int) -> None:
    """Record that a response in the block began at this time."""
    age = _age_of(corpus, block)
    while True:
        oldest_ms = load_acquire(age, "bits")
        if oldest_ms <= began_ms or replace(age, "bits", oldest_ms, began_ms):
            return


@kernel
def _age_of(corpus: CorpusView, block: int) -> Cell:
    address = control_of(corpus).ages + block % corpus.block_count * layout.CELL_BYTES
    age: Cell = struct_at(Cell, address)
    return age


@kernel
def _block_address(corpus: CorpusView, block: int) -> int:
    index = block - corpus.lap_start
    return corpus.ring + (index + corpus.block_count if index < 0 else index) * layout.BLOCK_BYTES
