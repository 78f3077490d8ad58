"""Declare the corpus's memory: a ring of blocks, a directory, accounts and the n-gram table.

Block numbers only grow, and block n lies at n modulo the ring's size. Writers take new blocks at
the write position. The sweep runs ahead of them, and drops each old block or copies it there.

Every cell is one atomic word: its high half is a stamp made of its block's number, and its low half
is a value. So a cell proves which block it was written for, and that block's key cells prove the
namespace. No kill, race or reuse can make one namespace's token pass for another's, and no reader
takes a lock. The three tables hold only hints about the ring.

Linked blocks make a chain. It holds its namespace's name, and then one response or several short
ones, each a header followed by tokens. A response is gone once its chain's first block is.
"""

import ctypes
import mmap
from typing import Annotated, Final

import numpy as np

from ngramd.shm.errors import DaemonError
from ngramd.shm.namespaces import KEY_WORDS, Namespace
from ngramd.shm.native.huge_pages import AlignedMapping
from ngramd.shm.native.structs import Struct, struct

CELL_BYTES: Final = 8
BLOCK_SHIFT: Final = 6
BLOCK_CELLS: Final = 1 << BLOCK_SHIFT
BLOCK_BYTES: Final = BLOCK_CELLS * CELL_BYTES

# A block's first cells hold the namespace's key. Links hold the low 32 bits of a block's number.
TO_PREVIOUS: Final = KEY_WORDS  # In a chain's first block, this is a META cell with the value 0.
TO_NEXT: Final = KEY_WORDS + 1  # Blank until the block has a next one.
ORDINAL: Final = KEY_WORDS + 2  # See `shares.py`. Blank once the block is released.
FIRST_VALUE: Final = KEY_WORDS + 3

# The kinds of cell, which differ in their stamps.
TOKEN: Final = 0  # Keys, links and ordinals have this kind too. A token of -1 is padding.
HEADER: Final = 1 << 30  # The first cell of a response's header.
META: Final = 2 << 30  # A header's other cells, and a namespace's name.

BUCKET_BYTES: Final = 64
TOMBSTONES_MAX: Final = 1024
JOURNAL_LEN: Final = 1 << 16
NEVER_MS: Final = 1 << 62

# How the corpus's size is divided. The n-gram table takes the rest.
_RING_PERCENT: Final = 35
_DIRECTORY_PERCENT: Final = 3
_ACCOUNTS_PERCENT: Final = 2


@struct
class Tombstone(Struct):
    """A tombstone keeps responses that began by `until_ms` from being stored in a namespace."""

    until_ms: int
    is_recursive: bool
    namespace: Namespace


@struct
class JournalEntry(Struct):
    """An entry tells the fleet's process that a response has grown or finished."""

    header_position: int  # The position of the response's header.
    after: int  # The position that the new tokens follow.
    offset: int  # How many of the response's tokens came before the new ones.
    checksum: int  # The sum of the fields above, the entry's number and 1.


@struct
class CorpusControl(Struct):
    """All processes share this state. The padding prevents false sharing between its groups."""

    # The ring holds the blocks between these. Both start at its size: no block is numbered 0.
    blocks_swept: int
    blocks_taken: int
    _pad0: Annotated[list[int], 14]

    tombstone_count: int  # How many were ever added.
    tombstone_time_ms: int  # The latest `until_ms` of any tombstone.
    lost_tombstone_ms: int  # The latest `until_ms` of any tombstone that was overwritten.
    expired_until_ms: int
    has_journal: int
    ages: int  # The address of a time for each block, or 0 with no retention. See `flag_block`.
    _pad1: Annotated[list[int], 10]

    lock_holder: int  # The pid that has the ring's lock, so may move and erase blocks, or 0.
    heartbeat: int  # The lock's holder raises this as it makes progress.
    moving_from: int  # The latest move, which is repeated if the lock's holder was killed.
    moving_to: int
    moves_in_a_row: int
    _pad2: Annotated[list[int], 11]

    held_blocks: int
    pinned_blocks: int
    tenants: int
    evicted: int  # Responses evicted so far.
    finishes: int  # Responses finished so far.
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
    """A view holds one process's addresses for the corpus, and the ring's bounds as last read."""

    # As of the last `refresh`, the ring holds `range(oldest_block, block_limit)`.
    oldest_block: int
    block_limit: int
    lap_start: int  # The latest block that lies at the ring's start.
    block_count: int
    control: int  # An address, as are `ring`, `buckets`, `accounts` and `directory`.
    ring: int
    buckets: int
    bucket_count: int
    accounts: int
    account_count: int
    directory: int
    directory_lines: int
    size_bytes: int
    sees_swept: bool  # Whether swept blocks stay readable until they are overwritten.


class CorpusMemory:
    """Map the corpus for forked processes to share. Pages take memory only once they are used."""

    def __init__(self, size_bytes: int, has_retention: bool = False) -> None:
        self.block_count = size_bytes * _RING_PERCENT // 100 // BLOCK_BYTES
        try:
            self.mapping = AlignedMapping(size_bytes)  # Look-ups are bound by misses in the TLB.
        except OSError as error:
            raise DaemonError(f"cannot map a corpus of {size_bytes} bytes: {error}") from None
        self.memory = self.mapping.memory
        self.control = CorpusControl.from_buffer(mmap.mmap(-1, ctypes.sizeof(CorpusControl)))
        self.control.blocks_taken = self.control.blocks_swept = self.block_count
        if has_retention:
            self.ages = np.frombuffer(mmap.mmap(-1, self.block_count * CELL_BYTES), np.int64)
            self.ages[:] = NEVER_MS
            self.control.ages = self.ages.ctypes.data

    @property
    def is_used(self) -> bool:
        return self.control.blocks_taken > self.block_count

    def bytes_of(self, blocks: int) -> int:
        """Return the size of so many blocks, including their proportional part of the tables."""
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
            control=ctypes.addressof(self.control),
            ring=ring,
            buckets=buckets,
            bucket_count=(ring + size_bytes - buckets) // BUCKET_BYTES,
            accounts=accounts,
            account_count=account_lines,
            directory=directory,
            directory_lines=directory_lines,
            size_bytes=size_bytes,
        )
