"""Wipe responses out of the ring, and their traces out of the n-gram table, in compiled code.

The caller must hold the ring's lock (see `store/eviction.py`), except for `scrub_table`.
"""

from typing import Final

from ngramd.daemon.corpus.index.table import ENTRIES, Bucket
from ngramd.daemon.corpus.store import blocks, headers, layout
from ngramd.daemon.corpus.store.blocks import BLANK, NO_VALUE, look_at, whole_position
from ngramd.daemon.corpus.store.eviction import send_heartbeat
from ngramd.daemon.corpus.store.layout import BLOCK_CELLS, BLOCK_SHIFT, FIRST_VALUE, CorpusView
from ngramd.daemon.corpus.store.shares import Account, account_of, release_block
from ngramd.daemon.corpus.store.writer import Writer, uncount_response
from ngramd.shm.native.arithmetic import LOW_32_BITS
from ngramd.shm.native.atomics import load_acquire, replace, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import copy_struct, struct_at
from ngramd.shm.native.vectors import as_bits, load_vector

_NUMBER_BITS: Final = (1 << 30) - 1  # The bits of a stamp that do not depend on the cell's kind.


@kernel
def erase_response(writer: Writer, header: int) -> None:
    """Overwrite a response, and wipe its chain if that holds no other."""
    corpus = writer.corpus
    blocks.refresh(corpus)
    if not headers.is_live(corpus, header):
        return
    send_heartbeat(corpus)
    position = blocks.next_position(corpus, header + headers.HEADER_CELLS - 1)
    while look_at(corpus, position)[0] == layout.TOKEN:
        blocks.write_at(corpus, position, layout.TOKEN, NO_VALUE)
        position = blocks.next_position(corpus, position)
    # The header goes last, so that after a kill the response can be found and erased again.
    headers.write_header(corpus, header, 0, 0, headers.ERASED | headers.FINISHED)
    block = blocks.first_block_of(corpus, header >> BLOCK_SHIFT)
    if not _has_live_response(corpus, block):
        _wipe_chain(writer, block)


@kernel
def wipe_leftovers(writer: Writer) -> None:
    """Wipe what is left of dropped chains and earlier laps, whose namespace is no longer known."""
    corpus = writer.corpus
    blocks.refresh(corpus)
    for block in range(corpus.block_limit - corpus.block_count, corpus.block_limit):
        _wipe_leftovers_in(writer, block)


@kernel
def expire_block(writer: Writer, index: int, until_ms: int, is_being_read: bool) -> None:
    """Erase what has expired or is left over at this index of the ring, and record its age.

    While the corpus `is_being_read`, a block that has been swept is left for later, since a scan
    reads a moved block at its old position.
    """
    corpus = writer.corpus
    blocks.clear_age(corpus, index)
    blocks.refresh(corpus)
    block = corpus.block_limit - 1 - (corpus.block_limit - 1 - index) % corpus.block_count
    if block < corpus.oldest_block and is_being_read:
        blocks.flag_block(corpus, block)
        return
    _wipe_leftovers_in(writer, block)
    for cell in range(FIRST_VALUE, BLOCK_CELLS if blocks.is_in_use(corpus, block) else 0):
        header = (block << BLOCK_SHIFT) + cell
        if blocks.read(corpus, block, cell, layout.HEADER) == NO_VALUE:
            continue
        if headers.marks_at(corpus, header) & (headers.ERASED | headers.IS_PINNED):
            continue
        if headers.began_ms_at(corpus, header) > until_ms:
            blocks.note_age(corpus, block, headers.began_ms_at(corpus, header))
        else:
            uncount_response(writer, header)
            erase_response(writer, header)


@kernel
def scrub_table(corpus: CorpusView, scratch: Bucket) -> int:
    """Remove the table's entries that point at no token, and return how many there were."""
    removed = 0
    for number in range(corpus.bucket_count):
        address = corpus.buckets + number * layout.BUCKET_BYTES
        if as_bits(load_vector(address, ENTRIES) == 0) == (1 << ENTRIES) - 1:
            continue
        copy_struct(scratch, struct_at(Bucket, address))
        blocks.refresh(corpus)  # After the copy, so that no entry in it is newer than the view.
        free, before = ENTRIES, removed
        # A bucket fills from its end. Compact it, as if the removed entries had never been there.
        for entry in range(ENTRIES - 1, -1, -1):
            key, position = scratch.keys[entry], scratch.positions[entry]
            scratch.keys[entry] = scratch.positions[entry] = 0
            if key and look_at(corpus, whole_position(corpus, position))[1] != NO_VALUE:
                free -= 1
                scratch.keys[free], scratch.positions[free] = key, position
            elif key:
                removed += 1
        if removed > before:
            copy_struct(struct_at(Bucket, address), scratch)
    return removed


@kernel
def _wipe_leftovers_in(writer: Writer, block: int) -> None:
    """Wipe the block if it has values but is in no chain, and zero its cells from earlier laps."""
    corpus = writer.corpus
    send_heartbeat(corpus)
    # A value is written after its block's links, so a block that has one is not half made.
    has_value = look_at(corpus, (block << BLOCK_SHIFT) + FIRST_VALUE)[0] != BLANK
    is_linked = blocks.continues_chain(corpus, block)
    if has_value and not (
        blocks.is_in_use(corpus, block) and (is_linked or blocks.starts_chain(corpus, block))
    ):
        _wipe_chain(writer, block)
    # A writer may be filling this block, or reusing its memory for the next lap's block.
    current = block if block >= corpus.oldest_block else block + corpus.block_count
    for number in range(BLOCK_CELLS):
        cell = blocks.cell_of(corpus, block, number)
        bits = load_acquire(cell, "bits")
        if bits and ((bits >> 32 & LOW_32_BITS) ^ current) & _NUMBER_BITS:
            replace(cell, "bits", bits, 0)


@kernel
def _has_live_response(corpus: CorpusView, block: int) -> bool:
    position = (block << BLOCK_SHIFT) + FIRST_VALUE
    while True:
        kind, _ = look_at(corpus, position)
        if kind == BLANK or (kind == layout.HEADER and headers.is_live(corpus, position)):
            return kind != BLANK
        position = blocks.next_position(corpus, position)


@kernel
def _wipe_chain(writer: Writer, block: int) -> None:
    corpus = writer.corpus
    while block:
        following = blocks.next_block(corpus, block)
        address = account_of(corpus, block, writer.namespace)
        release_block(corpus, block, writer.namespace)
        if address and struct_at(Account, address).blocks == 0:
            struct_at(Account, address).evicted = 0
        for cell in range(BLOCK_CELLS - 1, -1, -1):
            store_release(blocks.cell_of(corpus, block, cell), "bits", 0)
        block = following
