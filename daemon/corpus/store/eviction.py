"""Sweep the ring to make room: drop the oldest block, or move it to the write position to keep it.

The supervisor keeps a margin free. A writer that has nearly used it up sweeps for itself, so what
is kept does not depend on how fast others write. A move takes one block and frees one, so it never
shrinks the margin.

Only the holder of the ring's lock may sweep or erase. The supervisor frees the lock of a holder
that has died, and the next holder repeats its last move.
"""

from typing import Final

from ngramd.daemon.corpus.index.contexts import CONTEXT_LEN_MAX
from ngramd.daemon.corpus.store import blocks, layout, shares
from ngramd.daemon.corpus.store.blocks import NO_VALUE, control_of
from ngramd.daemon.corpus.store.headers import add_to_directory, is_live
from ngramd.daemon.corpus.store.layout import BLOCK_SHIFT, FIRST_VALUE, HEADER, TOKEN, CorpusView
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

_MARGIN_DIVISOR: Final = 32  # The margin is 1/32 of the ring.
_MARGIN_BLOCKS_MIN: Final = 32
_EXTRA_BLOCKS: Final = 16  # A writer frees this many more than it must.
_STUCK_NS: Final = 100_000_000
_SLEEP_NS: Final = 50_000


@kernel
def margin_blocks(corpus: CorpusView) -> int:
    return max(corpus.block_count // _MARGIN_DIVISOR, _MARGIN_BLOCKS_MIN)


@kernel
def free_blocks(corpus: CorpusView) -> int:
    """Return how many blocks were free at the last `refresh`."""
    return corpus.block_count - (corpus.block_limit - corpus.oldest_block)


@kernel
def is_short_of_room(corpus: CorpusView) -> bool:
    return free_blocks(corpus) < margin_blocks(corpus) // 2


@kernel
def make_room(writer: Writer) -> bool:
    """Sweep, or wait for the lock's holder. Return False if that has stopped making progress."""
    corpus, control = writer.corpus, control_of(writer.corpus)
    heartbeat, since_ns = load_acquire(control, "heartbeat"), monotonic_ns()
    while is_short_of_room(corpus):
        if try_lock(writer):
            sweep(writer, margin_blocks(corpus) // 2 + _EXTRA_BLOCKS, corpus.block_count * 3)
            unlock(corpus)
        elif load_acquire(control, "heartbeat") != heartbeat:
            heartbeat, since_ns = control.heartbeat, monotonic_ns()
        elif heartbeat + 1 == writer.stuck_heartbeat or monotonic_ns() - since_ns > _STUCK_NS:
            writer.stuck_heartbeat = heartbeat + 1
            return False
        else:
            futex_wait(corpus.control, control.blocks_swept, _SLEEP_NS)  # Nobody wakes it.
        blocks.refresh(corpus)
    return True


@kernel
def try_lock(writer: Writer) -> bool:
    """Take the ring's lock, and finish any interrupted move. Return False if the lock is held."""
    control = control_of(writer.corpus)
    if not replace(control, "lock_holder", 0, getpid()):
        return False
    send_heartbeat(writer.corpus)
    if control.moving_from == control.blocks_swept:
        sweep(writer, writer.corpus.block_count, 1)
    return True


@kernel
def unlock(corpus: CorpusView) -> None:
    store_release(control_of(corpus), "lock_holder", 0)


@kernel
def send_heartbeat(corpus: CorpusView) -> None:
    store_release(control_of(corpus), "heartbeat", control_of(corpus).heartbeat + 1)


@kernel
def sweep(writer: Writer, wanted_blocks: int, count_max: int) -> bool:
    """Sweep up to `count_max` blocks, under the lock. Return whether `wanted_blocks` are free."""
    corpus, control = writer.corpus, control_of(writer.corpus)
    for _ in range(count_max):
        blocks.refresh(corpus)
        if free_blocks(corpus) >= wanted_blocks:
            return True
        block = corpus.oldest_block
        if control.moving_from == block or _is_to_be_kept(writer, block):
            _move(writer, block)
            control.moves_in_a_row += 1
        else:
            _drop_chain(writer, block)
            control.moves_in_a_row = 0
        shares.audit_account(corpus, block)
        store_release(control, "blocks_swept", block + 1)
        blocks.flag_block(corpus, block)
        send_heartbeat(corpus)
    return False


@kernel
def _is_to_be_kept(writer: Writer, block: int) -> bool:
    corpus = writer.corpus
    if not blocks.is_in_use(corpus, block):
        return False
    if not blocks.starts_chain(corpus, block):  # A chain's first block decides for all of it.
        return blocks.continues_chain(corpus, block)
    moves = control_of(corpus).moves_in_a_row  # Bounded, in case wrong accounts would keep all.
    if blocks.read(corpus, block, layout.ORDINAL, TOKEN) == shares.PINNED:
        return moves < 2 * corpus.block_count
    account = shares.account_of(corpus, block, writer.namespace)
    return moves < corpus.block_count and shares.is_within_share(corpus, account)


@kernel
def _drop_chain(writer: Writer, block: int) -> None:
    corpus = writer.corpus
    while blocks.is_in_use(corpus, block):
        account, evicted = shares.account_of(corpus, block, writer.namespace), 0
        for cell in range(FIRST_VALUE, layout.BLOCK_CELLS):
            header = (block << BLOCK_SHIFT) + cell
            if blocks.read(corpus, block, cell, HEADER) != NO_VALUE and is_live(corpus, header):
                evicted += 1
                if control_of(corpus).ages:  # When it expires, nothing will lead to its entries.
                    uncount_response(writer, header)
        if evicted:
            add(control_of(corpus), "evicted", evicted)
        if account:
            struct_at(shares.Account, account).evicted += evicted
        shares.release_block(corpus, block, writer.namespace)
        blocks.flag_block(corpus, block)
        block = blocks.next_block(corpus, block)


@kernel
def _move(writer: Writer, source: int) -> None:
    """Copy a block to the write position, and relink its chain. Each step is safe to repeat."""
    corpus, control = writer.corpus, control_of(writer.corpus)
    if control.moving_from != source:
        store_release(control, "moving_to", blocks.take_block(corpus))
        store_release(control, "moving_from", source)
    target = control.moving_to
    for cell in range(layout.BLOCK_CELLS):
        kind, value = blocks.look_at(corpus, (source << BLOCK_SHIFT) + cell)
        if kind != blocks.BLANK:
            blocks.write(corpus, target, cell, kind, value)
    previous = blocks.linked_block(corpus, source, layout.TO_PREVIOUS)
    blocks.write(corpus, previous, layout.TO_NEXT, TOKEN, target)
    following = blocks.linked_block(corpus, source, layout.TO_NEXT)
    blocks.write(corpus, following, layout.TO_PREVIOUS, TOKEN, target)
    account = shares.account_of(corpus, target, writer.namespace)
    if account:
        shares.note_move(account, target)
    _reindex(writer, target, source)
    blocks.flag_block(corpus, target)


@kernel
def _reindex(writer: Writer, block: int, former_block: int) -> None:
    """Point the directory and the table at a moved block. `writer.namespace` must have its key."""
    corpus, text, first = writer.corpus, words(text_of(writer)), block << BLOCK_SHIFT
    writer.table.is_kept = writer.table.is_recounting = True
    earlier, count = read_context(writer, blocks.previous_position(corpus, first + FIRST_VALUE)), 0
    for cell in range(FIRST_VALUE, layout.BLOCK_CELLS + 1):  # The extra round counts the last run.
        kind, value = blocks.look_at(corpus, first + cell if cell < layout.BLOCK_CELLS else 0)
        if kind == TOKEN and value != NO_VALUE:
            text[CONTEXT_LEN_MAX + count], writer.scratch.positions[count] = value, first + cell
            count += 1
            continue
        if count:
            count_written(writer, writer.namespace, text, CONTEXT_LEN_MAX, count, earlier)
        earlier = count = 0
        if kind == HEADER and is_live(corpus, first + cell):
            add_to_directory(corpus, first + cell, (former_block << BLOCK_SHIFT) + cell)
