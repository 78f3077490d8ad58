"""What lies where in the corpus: a ring of blocks, and three tables of hints about it.

Blocks are numbered for ever, and block n lies at n modulo the ring's size. Writers take blocks at
the ring's head. The sweep goes ahead of them, and drops each block or copies it to the head.

Every cell is one atomic word: a stamp made of its block's number above, and a value below. So a
cell proves which block it was written for, and that block's key cells prove the namespace. No kill,
race or reuse can make one namespace's token pass for another's, and no reader takes a lock.

Linked blocks make a chain. Its values are its namespace's name, and then one response or several
short ones, each a head and its tokens. A response is gone once its chain's first block is.
"""

import ctypes
import mmap
from typing import Annotated, Final

import numpy as np

from ngramd.shm.errors import DaemonError
from ngramd.shm.namespaces import KEY_WORDS, Namespace
from ngramd.shm.native.huge_pages import AlignedMapping
from ngramd.shm.native.structs import WORD_BYTES, Struct, struct

CELL_BYTES: Final = 8
BLOCK_SHIFT: Final = 6
BLOCK_CELLS: Final = 1 << BLOCK_SHIFT
BLOCK_BYTES: Final = BLOCK_CELLS * CELL_BYTES

# A block's first cells hold the namespace's key. Links hold the low 32 bits of a block's number.
TO_PREVIOUS: Final = KEY_WORDS  # A NOTE in a chain's first block.
TO_NEXT: Final = KEY_WORDS + 1  # Written when there is one.
ORDINAL: Final = KEY_WORDS + 2  # See `shares.py`. Blank once the block is given up.
FIRST_VALUE: Final = KEY_WORDS + 3

# The kinds of cell, which differ in their stamps.
TOKEN: Final = 0  # Or a key, a link or an ordinal. A token of -1 is filling.
HEAD: Final = 1 << 30  # A head's first cell.
NOTE: Final = 2 << 30  # Its others, and names.

BUCKET_BYTES: Final = 64
TOMBSTONES_MAX: Final = 1024
JOURNAL_LEN: Final = 1 << 16
NEVER_MS: Final = 1 << 62

# Of the corpus's size. The table of successors takes the rest.
_RING_PERCENT: Final = 35
_DIRECTORY_PERCENT: Final = 3
_ACCOUNTS_PERCENT: Final = 2


@struct
class Tombstone(Struct):
    """Responses that began by this time are not to be stored under this name."""

    until_ms: int
    is_recursive: bool
    namespace: Namespace


@struct
class JournalEntry(Struct):
    """A response has grown, or has finished."""

    head: int
    after: int  # The position that the new tokens follow.
    offset: int  # How many of its tokens came before them.
    checksum: int  # The sum of those, the entry's number and 1.


@struct
class CorpusHeader(Struct):
    """Groups that are written at different paces lie apart."""

    # The ring holds the blocks between these. Both start at its size: no block is numbered 0.
    blocks_swept: int
    blocks_taken: int
    _pad0: Annotated[list[int], 14]

    tombstone_count: int  # Ever raised.
    tombstone_time_ms: int  # The latest time of any bar,
    lost_tombstone_ms: int  # and of any that was written over.
    expired_until_ms: int
    has_journal: int
    ages: int  # The address of a time for each block, or 0. See `ages.py`.
    _pad1: Annotated[list[int], 10]

    sweeper: int  # The pid of who may move and erase blocks, or 0.
    sweeper_beat: int
    moving_from: int  # The latest move, which is done again if its sweeper was killed.
    moving_to: int
    moves_in_a_row: int
    _pad2: Annotated[list[int], 11]

    held_blocks: int
    pinned_blocks: int
    tenants: int
    evicted: int  # Responses.
    finishes: int
    journal_len: int
    _pad3: Annotated[list[int], 10]

    tombstones: Annotated[list[Tombstone], TOMBSTONES_MAX]
    journal: Annotated[list[JournalEntry], JOURNAL_LEN]


@struct
class Cell(Struct):
    bits: int


@struct
class Block(Struct):
    cells: Annotated[list[Cell], BLOCK_CELLS]


@struct
class CorpusView(Struct):
    """One process's view of the corpus."""

    # As of the last look. The ring holds the blocks from the floor up to the limit.
    block_floor: int
    block_limit: int
    lap_start: int  # The latest block that lies at the ring's start.
    block_count: int
    header: int  # Addresses.
    ring: int
    buckets: int
    bucket_count: int
    accounts: int
    account_count: int
    directory: int
    directory_words: int
    size_bytes: int
    sees_swept: bool  # It reads on in blocks that are swept, until they are written over.


class CorpusMemory:
    """The mappings, which forked processes share. They take memory only once they are used."""

    def __init__(self, size_bytes: int, has_retention: bool = False) -> None:
        self.block_count = size_bytes * _RING_PERCENT // 100 // BLOCK_BYTES
        try:
            self.mapping = AlignedMapping(size_bytes)  # Look-ups are bound by misses in the TLB.
        except OSError as error:
            raise DaemonError(f"cannot map a corpus of {size_bytes} bytes: {error}") from None
        self.memory = self.mapping.memory
        self.header = CorpusHeader.from_buffer(mmap.mmap(-1, ctypes.sizeof(CorpusHeader)))
        self.header.blocks_taken = self.header.blocks_swept = self.block_count
        if has_retention:
            self.ages = np.frombuffer(mmap.mmap(-1, self.block_count * CELL_BYTES), np.int64)
            self.ages[:] = NEVER_MS
            self.header.ages = self.ages.ctypes.data

    @property
    def is_used(self) -> bool:
        return self.header.blocks_taken > self.block_count

    def bytes_of(self, blocks: int) -> int:
        """With their part of the tables, so that all blocks make the corpus's size."""
        return blocks * len(self.memory) // self.block_count

    def view(self) -> CorpusView:
        size_bytes = len(self.memory)
        lines = size_bytes // BUCKET_BYTES
        directory_lines = lines * _DIRECTORY_PERCENT // 100
        account_lines = lines * _ACCOUNTS_PERCENT // 100
        ring = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        directory = ring + self.block_count * BLOCK_BYTES
        accounts = directory + directory_lines * BUCKET_BYTES
        buckets = accounts + account_lines * BUCKET_BYTES
        return CorpusView(
            block_count=self.block_count,
            header=ctypes.addressof(self.header),
            ring=ring,
            buckets=buckets,
            bucket_count=(ring + size_bytes - buckets) // BUCKET_BYTES,
            accounts=accounts,
            account_count=account_lines,
            directory=directory,
            directory_words=directory_lines * BUCKET_BYTES // WORD_BYTES,
            size_bytes=size_bytes,
        )
