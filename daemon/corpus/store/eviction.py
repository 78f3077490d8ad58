"""Make room at the ring's head: drop the oldest block, or copy it to the head if it is to be kept.

The supervisor keeps a margin free. A writer that has nearly used it up sweeps for itself, so what
is kept does not depend on how fast others write. A copy takes one block and frees one, so the
margin never shrinks while it is made.

One process at a time is the sweeper. The supervisor ends the turn of one that has died, and the
next does its last move again.
"""

from typing import Final

from ngramd.daemon.corpus.index.contexts import CONTEXT_LEN_MAX
from ngramd.daemon.corpus.store import blocks, layout, shares
from ngramd.daemon.corpus.store.ages import flag_block
from ngramd.daemon.corpus.store.headers import is_live, list_header
from ngramd.daemon.corpus.store.writer import (
    Writer,
    count_written,
    read_context,
    text_of,
    uncount_response,
)
from ngramd.shm.native.atomics import add, load_acquire, replace, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import futex_wait, getpid, monotonic_ns
from ngramd.shm.native.memory import struct_at, words

_MARGIN_PARTS: Final = 32  # The margin is one of so many parts of the ring.
_MARGIN_BLOCKS_MIN: Final = 32
_SPARE_BLOCKS: Final = 16  # A writer sweeps so many more than it must.
_STUCK_NS: Final = 100_000_000
_SLEEP_NS: Final = 50_000


@kernel
def margin_blocks(corpus: layout.CorpusView) -> int:
    return max(corpus.block_count // _MARGIN_PARTS, _MARGIN_BLOCKS_MIN)


@kernel
def free_blocks(corpus: layout.CorpusView) -> int:
    """As of the last `refresh`."""
    return corpus.block_count - (corpus.block_limit - corpus.block_floor)


@kernel
def is_short_of_room(corpus: layout.CorpusView) -> bool:
    return free_blocks(corpus) < margin_blocks(corpus) // 2


@kernel
def make_room(writer: Writer) -> bool:
    """Sweep, or wait for whoever is sweeping. False if that one has stopped getting on."""
    corpus, header = writer.corpus, blocks.header_of(writer.corpus)
    beat, since_ns = load_acquire(header, "sweeper_beat"), monotonic_ns()
    while is_short_of_room(corpus):
        if begin_turn(writer):
            sweep(writer, margin_blocks(corpus) // 2 + _SPARE_BLOCKS, corpus.block_count * 3)
            end_turn(corpus)
        elif load_acquire(header, "sweeper_beat") != beat:
            beat, since_ns = header.sweeper_beat, monotonic_ns()
        elif beat + 1 == writer.stuck_beat or monotonic_ns() - since_ns > _STUCK_NS:
            writer.stuck_beat = beat + 1
            return False
        else:
            futex_wait(corpus.header, header.blocks_swept, _SLEEP_NS)  # Nobody wakes it.
        blocks.refresh(corpus)
    return True


@kernel
def begin_turn(writer: Writer) -> bool:
    """Become the sweeper, unless another is."""
    header = blocks.header_of(writer.corpus)
    if not replace(header, "sweeper", 0, getpid()):
        return False
    show_life(writer.corpus)
    if header.moving_from == header.blocks_swept:
        sweep(writer, writer.corpus.block_count, 1)
    return True


@kernel
def end_turn(corpus: layout.CorpusView) -> None:
    store_release(blocks.header_of(corpus), "sweeper", 0)


@kernel
def show_life(corpus: layout.CorpusView) -> None:
    store_release(
        blocks.header_of(corpus), "sweeper_beat", blocks.header_of(corpus).sweeper_beat + 1
    )


@kernel
def sweep(writer: Writer, wanted_blocks: int, count_max: int) -> bool:
    """In a turn. Return whether so many blocks are free."""
    corpus, header = writer.corpus, blocks.header_of(writer.corpus)
    for _ in range(count_max):
        blocks.refresh(corpus)
        if free_blocks(corpus) >= wanted_blocks:
            return True
        block = corpus.block_floor
        if header.moving_from == block or _is_to_be_kept(writer, block):
            _move(writer, block)
            header.moves_in_a_row += 1
        else:
            _drop_chain(writer, block)
            header.moves_in_a_row = 0
        shares.audit_account(corpus, block)
        store_release(header, "blocks_swept", block + 1)
        flag_block(corpus, block)
        show_life(corpus)
    return False


@kernel
def _is_to_be_kept(writer: Writer, block: int) -> bool:
    """A chain's first block decides for all."""
    corpus = writer.corpus
    if not blocks.is_in_use(corpus, block):
        return False
    if not blocks.is_first(corpus, block):
        previous = blocks.linked_block(corpus, block, layout.TO_PREVIOUS)
        return (
            blocks.is_in_use(corpus, previous)
            and blocks.linked_block(corpus, previous, layout.TO_NEXT) == block
        )
    moves = blocks.header_of(corpus).moves_in_a_row  # Should accounts be so wrong that all is kept.
    if blocks.read(corpus, block, layout.ORDINAL, layout.TOKEN) == shares.PINNED:
        return moves < 2 * corpus.block_count
    account = shares.account_of(corpus, block, writer.namespace)
    return moves < corpus.block_count and shares.is_within_share(corpus, account)


@kernel
def _drop_chain(writer: Writer, block: int) -> None:
    corpus = writer.corpus
    while blocks.is_in_use(corpus, block):
        account, evicted = shares.account_of(corpus, block, writer.namespace), 0
        for cell in range(layout.FIRST_VALUE, layout.BLOCK_CELLS):
            head = (block << layout.BLOCK_SHIFT) + cell
            if blocks.read(corpus, block, cell, layout.HEAD) != blocks.NO_VALUE and is_live(
                corpus, head
            ):
                evicted += 1
                if blocks.header_of(
                    corpus
                ).ages:  # By the time it expires, nothing leads to its entries.
                    uncount_response(writer, head)
        if evicted:
            add(blocks.header_of(corpus), "evicted", evicted)
        if account:
            struct_at(shares.Account, account).evicted += evicted
        shares.give_up_block(corpus, block, writer.namespace)
        flag_block(corpus, block)
        following = blocks.linked_block(corpus, block, layout.TO_NEXT)
        block = (
            following if blocks.linked_block(corpus, following, layout.TO_PREVIOUS) == block else 0
        )


@kernel
def _move(writer: Writer, source: int) -> None:
    """Each step can be done twice."""
    corpus, header = writer.corpus, blocks.header_of(writer.corpus)
    if header.moving_from != source:
        store_release(header, "moving_to", blocks.take_block(corpus))
        store_release(header, "moving_from", source)
    target = header.moving_to
    for cell in range(layout.BLOCK_CELLS):
        kind, value = blocks.look_at(corpus, (source << layout.BLOCK_SHIFT) + cell)
        if kind != blocks.BLANK:
            blocks.write(corpus, target, cell, kind, value)
    blocks.write(
        corpus,
        blocks.linked_block(corpus, source, layout.TO_PREVIOUS),
        layout.TO_NEXT,
        layout.TOKEN,
        target,
    )
    blocks.write(
        corpus,
        blocks.linked_block(corpus, source, layout.TO_NEXT),
        layout.TO_PREVIOUS,
        layout.TOKEN,
        target,
    )
    account = shares.account_of(corpus, target, writer.namespace)
    if account:
        shares.note_move(account, target)
    _point_hints_at(writer, target, source)
    flag_block(corpus, target)


@kernel
def _point_hints_at(writer: Writer, block: int, former_block: int) -> None:
    """The directory's and the table's. The writer's `namespace` has the block's key."""
    corpus, text, first = writer.corpus, words(text_of(writer)), block << layout.BLOCK_SHIFT
    writer.table.is_kept = writer.table.is_recounting = True
    earlier, count = (
        read_context(writer, blocks.previous_position(corpus, first + layout.FIRST_VALUE)),
        0,
    )
    for cell in range(layout.FIRST_VALUE, layout.BLOCK_CELLS + 1):
        kind, value = blocks.look_at(corpus, first + cell if cell < layout.BLOCK_CELLS else 0)
        if kind == layout.TOKEN and value != blocks.NO_VALUE:
            text[CONTEXT_LEN_MAX + count], writer.count_scratch.positions[count] = (
                value,
                first + cell,
            )
            count += 1
            continue
        if count:
            count_written(writer, writer.namespace, text, CONTEXT_LEN_MAX, count, earlier)
        earlier = count = 0
        if kind == layout.HEAD and is_live(corpus, first + cell):
            list_header(corpus, first + cell, (former_block << layout.BLOCK_SHIFT) + cell)
