"""Wipe responses out of the ring, and every trace of them out of the rest. Each needs a turn."""

from typing import Final

from ngramd.daemon.corpus.index.table import ENTRIES, Bucket
from ngramd.daemon.corpus.store import blocks, headers, layout
from ngramd.daemon.corpus.store.ages import clear_age, flag_block, note_age
from ngramd.daemon.corpus.store.eviction import show_life
from ngramd.daemon.corpus.store.shares import Account, account_of, give_up_block
from ngramd.daemon.corpus.store.writer import Writer, uncount_response
from ngramd.shm.native.arithmetic import LOW_32_BITS
from ngramd.shm.native.atomics import load_acquire, replace, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, copy_bytes, struct_at
from ngramd.shm.native.vectors import as_bits, load_vector

_NUMBER_BITS: Final = (1 << 30) - 1  # Those of a stamp that no kind changes.


@kernel
def erase_response(writer: Writer, head: int) -> None:
    """With its chain, if that holds no other."""
    corpus = writer.corpus
    blocks.refresh(corpus)
    if not headers.is_live(corpus, head):
        return
    show_life(corpus)
    position = blocks.next_position(corpus, head + headers.HEADER_CELLS - 1)
    while blocks.look_at(corpus, position)[0] == layout.TOKEN:
        blocks.write(
            corpus,
            position >> layout.BLOCK_SHIFT,
            position & blocks.CELL_MASK,
            layout.TOKEN,
            blocks.NO_VALUE,
        )
        position = blocks.next_position(corpus, position)
    headers.write_header(
        corpus, head, 0, 0, headers.ERASED | headers.FINISHED
    )  # Last, so that a kill leaves it to be found.
    block = blocks.first_block_of(corpus, head >> layout.BLOCK_SHIFT)
    if not _has_live_response(corpus, block):
        _wipe_chain(writer, block)


@kernel
def wipe_leftovers(writer: Writer) -> None:
    """What is left of dropped chains and earlier laps, whose namespace can no longer be told."""
    corpus = writer.corpus
    blocks.refresh(corpus)
    for block in range(corpus.block_limit - corpus.block_count, corpus.block_limit):
        show_life(corpus)
        if _is_leftover(corpus, block):
            _wipe_chain(writer, block)
        _wipe_stale_cells(corpus, block)


@kernel
def expire_block(writer: Writer, place: int, until_ms: int, is_being_read: bool) -> None:
    """Erase what has expired or been left behind at this place in the ring, and record its age.

    While the corpus `is_being_read`, a block that has been swept is left for later, since a scan
    reads a block that has moved where it was.
    """
    corpus = writer.corpus
    clear_age(corpus, place)
    blocks.refresh(corpus)
    block = corpus.block_limit - 1 - (corpus.block_limit - 1 - place) % corpus.block_count
    if block < corpus.block_floor and is_being_read:
        flag_block(corpus, block)
        return
    show_life(corpus)
    if _is_leftover(corpus, block):
        _wipe_chain(writer, block)
    _wipe_stale_cells(corpus, block)
    for cell in range(
        layout.FIRST_VALUE, layout.BLOCK_CELLS if blocks.is_in_use(corpus, block) else 0
    ):
        head = (block << layout.BLOCK_SHIFT) + cell
        if blocks.read(corpus, block, cell, layout.HEAD) == blocks.NO_VALUE:
            continue
        if headers.marks_at(corpus, head) & (headers.ERASED | headers.IS_PINNED):
            continue
        if headers.began_ms_at(corpus, head) > until_ms:
            note_age(corpus, block, headers.began_ms_at(corpus, head))
        else:
            uncount_response(writer, head)
            erase_response(writer, head)


@kernel
def scrub_table(corpus: layout.CorpusView, scratch: Bucket) -> int:
    """Take out the entries that point at no token, and return how many. It needs no turn."""
    removed = 0
    for number in range(corpus.bucket_count):
        address = corpus.buckets + number * layout.BUCKET_BYTES
        if as_bits(load_vector(address, ENTRIES) == 0) == (1 << ENTRIES) - 1:
            continue
        copy_bytes(address_of(scratch), address, layout.BUCKET_BYTES)
        blocks.refresh(corpus)  # After the copy, so that no entry in it is newer than the view.
        free, before = ENTRIES, removed
        # A bucket fills from its end. The rest close up, as if the others had never been there.
        for entry in range(ENTRIES - 1, -1, -1):
            key, position = scratch.keys[entry], scratch.positions[entry]
            scratch.keys[entry] = scratch.positions[entry] = 0
            if (
                key
                and blocks.look_at(corpus, blocks.whole_position(corpus, position))[1]
                != blocks.NO_VALUE
            ):
                free -= 1
                scratch.keys[free], scratch.positions[free] = key, position
            elif key:
                removed += 1
        if removed > before:
            copy_bytes(address, address_of(scratch), layout.BUCKET_BYTES)
    return removed


@kernel
def _is_leftover(corpus: layout.CorpusView, block: int) -> bool:
    """Return whether the block holds values and belongs to no chain."""
    # A value is written after its block's links, so a block that has one is not half made.
    has_value = (
        blocks.look_at(corpus, (block << layout.BLOCK_SHIFT) + layout.FIRST_VALUE)[0]
        != blocks.BLANK
    )
    previous = blocks.linked_block(corpus, block, layout.TO_PREVIOUS)
    is_linked = (
        blocks.is_in_use(corpus, previous)
        and blocks.linked_block(corpus, previous, layout.TO_NEXT) == block
    )
    return has_value and not (
        blocks.is_in_use(corpus, block) and (is_linked or blocks.is_first(corpus, block))
    )


@kernel
def _has_live_response(corpus: layout.CorpusView, block: int) -> bool:
    position = (block << layout.BLOCK_SHIFT) + layout.FIRST_VALUE
    while True:
        kind, _ = blocks.look_at(corpus, position)
        if kind == blocks.BLANK or (kind == layout.HEAD and headers.is_live(corpus, position)):
            return kind != blocks.BLANK
        position = blocks.next_position(corpus, position)


@kernel
def _wipe_chain(writer: Writer, block: int) -> None:
    corpus = writer.corpus
    while block:
        following = blocks.linked_block(corpus, block, layout.TO_NEXT)
        if blocks.linked_block(corpus, following, layout.TO_PREVIOUS) != block:
            following = 0
        address = account_of(corpus, block, writer.namespace)
        give_up_block(corpus, block, writer.namespace)
        if address and struct_at(Account, address).blocks == 0:
            struct_at(Account, address).evicted = 0
        for cell in range(layout.BLOCK_CELLS - 1, -1, -1):
            store_release(blocks.cell_of(corpus, block, cell), "bits", 0)
        block = following


@kernel
def _wipe_stale_cells(corpus: layout.CorpusView, block: int) -> None:
    """A writer may be taking this place for the next lap's block, or filling this one."""
    own = block if block >= corpus.block_floor else block + corpus.block_count
    for number in range(layout.BLOCK_CELLS):
        cell = blocks.cell_of(corpus, block, number)
        bits = load_acquire(cell, "bits")
        if bits and ((bits >> 32 & LOW_32_BITS) ^ own) & _NUMBER_BITS:
            replace(cell, "bits", bits, 0)
