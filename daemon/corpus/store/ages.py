"""Keep, for each block of the ring, the time from which expiry must look at it.

That is when the oldest response with a header in the block began. A writer only flags the blocks
that it changes, and expiry works out their ages when it visits them. So expiry reads the blocks
that have changed or expired, and no others. Only a corpus with a retention has ages.
"""

from typing import Final

from ngramd.daemon.corpus.store.blocks import header_of
from ngramd.daemon.corpus.store.layout import CELL_BYTES, NEVER_MS, Cell, CorpusView
from ngramd.shm.native.atomics import exchange, load_acquire, replace, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import struct_at

_FLAGGED: Final = -1


@kernel
def flag_block(corpus: CorpusView, block: int) -> None:
    """Have expiry visit the block. Call this after changing it."""
    if header_of(corpus).ages:
        # Release, paired with the exchange in `clear_age`: the visit sees the change.
        store_release(_age_of(corpus, block), "bits", _FLAGGED)


@kernel
def clear_age(corpus: CorpusView, block: int) -> None:
    """Begin a visit. A change that the visit misses flags the block again."""
    exchange(_age_of(corpus, block), "bits", NEVER_MS)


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
    age: Cell = struct_at(Cell, header_of(corpus).ages + block % corpus.block_count * CELL_BYTES)
    return age
