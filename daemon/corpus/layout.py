"""What lies where in the corpus: a header, a ring of blocks, and the buckets of its index.

A response is a chain of blocks, taken from the ring as it grows. Blocks are numbered for ever, and
block n lies at n modulo the ring's size, so the oldest is written over first. A response is gone
once its first block is.

Every cell is one atomic word: its block's number above, and a value below. So a cell proves which
block it was written for, and that block's key cells prove the namespace. No kill, race or reuse
can make one namespace's token pass for another's, and there is no lock.

The values of a response, block after block, are: the length of its namespace's name in bytes, that
name, TOKENS_FOLLOW, and its tokens.
"""

import ctypes
import mmap
from typing import Annotated, Final

from ngramd.shm.errors import DaemonError
from ngramd.shm.namespaces import KEY_WORDS
from ngramd.shm.native.huge_pages import AlignedMapping
from ngramd.shm.native.structs import Struct, struct

CELL_BYTES: Final = 8
BLOCK_SHIFT: Final = 6
BLOCK_CELLS: Final = 1 << BLOCK_SHIFT
BLOCK_BYTES: Final = BLOCK_CELLS * CELL_BYTES

# A block's first cells hold the namespace's key. The next three hold distances, in blocks.
TO_FIRST: Final = KEY_WORDS
TO_PREVIOUS: Final = KEY_WORDS + 1  # 0 in a response's first block.
TO_NEXT: Final = KEY_WORDS + 2  # Written when there is one.
FIRST_VALUE: Final = KEY_WORDS + 3
TOKENS_FOLLOW: Final = -1

BUCKET_BYTES: Final = 64
_RING_PERCENT: Final = 33  # The index takes the rest.
_HEADER_BYTES: Final = mmap.PAGESIZE


@struct
class CorpusHeader(Struct):
    blocks_taken: int  # Ever, plus the ring's size: no block is numbered 0. Added to atomically.


@struct
class Cell(Struct):
    bits: int


@struct
class Block(Struct):
    cells: Annotated[list[Cell], BLOCK_CELLS]


@struct
class CorpusView(Struct):
    """One process's view of the corpus."""

    size_bytes: int
    header: int  # Addresses.
    ring: int
    buckets: int
    block_count: int
    bucket_count: int
    # As of the last look. The ring holds the `block_count` blocks below this one.
    block_limit: int
    lap_start: int  # The latest block that lies at the ring's start.


class CorpusMemory:
    """The mapping, which forked processes share. It takes memory only once it is used."""

    def __init__(self, size_bytes: int) -> None:
        self.block_count = size_bytes * _RING_PERCENT // 100 // BLOCK_BYTES
        try:
            self.mapping = AlignedMapping(size_bytes)  # Look-ups are bound by misses in the TLB.
        except OSError as error:
            raise DaemonError(f"cannot map a corpus of {size_bytes} bytes: {error}") from None
        self.memory = self.mapping.memory
        self.header = CorpusHeader.from_buffer(self.memory)
        self.header.blocks_taken = self.block_count
        self.ring_offset = _HEADER_BYTES

    @property
    def is_used(self) -> bool:
        return self.header.blocks_taken > self.block_count

    def view(self) -> CorpusView:
        address = ctypes.addressof(self.header)
        buckets_offset = self.ring_offset + self.block_count * BLOCK_BYTES
        return CorpusView(
            size_bytes=len(self.memory),
            header=address,
            ring=address + self.ring_offset,
            buckets=address + buckets_offset,
            block_count=self.block_count,
            bucket_count=(len(self.memory) - buckets_offset) // BUCKET_BYTES,
        )
