"""Append a response's tokens to the ring once, however often and by whomever they are sent.

A response starts a new chain, or goes into the spare room that a short one has left in its chain.
"""

from typing import Final

from ngramd.daemon.corpus.deletion.tombstones import count_tombstones, was_forgotten
from ngramd.daemon.corpus.index.contexts import CONTEXT_LEN_MAX
from ngramd.daemon.corpus.index.counting import SLICE_LEN, uncount_slice
from ngramd.daemon.corpus.store import blocks, headers, layout, shares
from ngramd.daemon.corpus.store.blocks import CELL_MASK, NO_VALUE, control_of
from ngramd.daemon.corpus.store.eviction import is_short_of_room, make_room
from ngramd.daemon.corpus.store.headers import FINISHED, HEADER_CELLS, IS_PINNED
from ngramd.daemon.corpus.store.layout import BLOCK_SHIFT, META, TOKEN, CorpusView
from ngramd.daemon.corpus.store.writer import (
    SPARES_MAX,
    Writer,
    count_written,
    read_context,
    text_of,
)
from ngramd.shm.namespaces import KEY_WORDS, NAME_SIZE_WORD, Namespace
from ngramd.shm.native.arithmetic import MULTIPLIER, add_multiply
from ngramd.shm.native.atomics import add, load_acquire
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import Int32Array, copy_words, struct_at, words
from ngramd.shm.native.structs import Struct, struct
from ngramd.shm.wire.records import ID_MASK

# A chain is dropped whole. So from this length on it takes another response only to fill its last
# block, and from twice this length it takes none.
PACKED_BLOCKS: Final = 4
_FULL_CELL: Final = 48  # A block that is written up to this cell counts as full.
_SPARES_SEARCHED: Final = 8
_YOUNG_DIVISOR: Final = 8  # A chain that began over 1/8 of a lap ago takes no more responses.
_SMALL_DIVISOR: Final = 8  # A namespace is small if it has at most 1/8 of the ring.
_RESTART_DIVISOR: Final = 4  # A response that fills over 1/4 of the ring does not start over.


@struct
class Response(Struct):
    """This tracks a response that is being stored. The caller fills in the first three fields."""

    id: int
    began_ms: int
    marks: int
    header: int  # Its position, or 0 until the response has been begun or found.
    last_position: int
    length: int  # How many of its tokens are stored.
    former_len: int  # How many of those were stored under a former id.
    tombstones_seen: int
    first_block: int  # Its chain's first block, or 0 if this writer did not begin the response.
    blocks: int  # The length of its chain.
    is_closed: bool  # It is finished, forgotten or expired.
    is_kept: bool  # See `Table.is_kept`.
    was_restarted: bool


@kernel
def store_tokens(
    writer: Writer,
    namespace: Namespace,
    response: Response,
    tokens: Int32Array,
    first: int,
    stop: int,
    offset: int,
) -> int:
    """Store those of `tokens[first:stop]` that are new, and return how many they are.

    `tokens[first]` is the response's token number `offset`. Tokens that would leave a gap are
    ignored. Otherwise an open response is cut short only if the holder of the ring's lock is stuck.
    """
    stored = 0
    while True:
        _locate(writer.corpus, namespace, response)
        start = first + response.length - offset
        if response.is_closed or not first <= start < stop:
            return stored
        if is_short_of_room(writer.corpus):
            if make_room(writer):
                continue  # That may have moved or dropped this very response.
            return stored
        count = min(stop - start, SLICE_LEN)
        _append(writer, namespace, response, tokens, start, count, start - first)
        stored += count
        if start + count == stop:
            return stored


@kernel
def finish_response(writer: Writer, namespace: Namespace, response: Response, length: int) -> None:
    """Mark the response as finished, if all of its `length` tokens are stored."""
    corpus = writer.corpus
    _locate(corpus, namespace, response)
    if response.header == 0 or response.length != length or response.is_closed:
        return
    if headers.add_mark(corpus, response.header, FINISHED, ~response.marks & headers.SHARED):
        add(control_of(corpus), "finishes", 1)
        _add_to_journal(writer, response, response.last_position)
        _leave_spare(writer, namespace, response)


@inlined_kernel
def write_value(
    writer: Writer, namespace: Namespace, response: Response, kind: int, value: int
) -> None:
    _advance(writer, namespace, response)
    blocks.write_at(writer.corpus, response.last_position, kind, value)


@kernel
def _locate(corpus: CorpusView, namespace: Namespace, response: Response) -> None:
    """Find out how much of the response is stored, and whether it takes any more."""
    blocks.refresh(corpus)
    tombstones = count_tombstones(corpus)
    if not response.marks & IS_PINNED:  # Pins come from a loader, which has read the ledger.
        began_ms, seen = response.began_ms, response.tombstones_seen
        response.is_closed |= _must_be_erased(corpus, namespace, began_ms, seen)
    response.tombstones_seen = tombstones
    if response.is_closed:
        return
    last_block = response.last_position >> BLOCK_SHIFT
    if not (
        response.header != 0
        and headers.is_live(corpus, response.header)
        and blocks.is_in_use(corpus, last_block)
        and blocks.has_key(corpus, namespace, last_block)
    ):
        _find_again(corpus, namespace, response)
    if response.header:
        response.is_closed = headers.marks_at(corpus, response.header) & FINISHED != 0


@kernel
def _find_again(corpus: CorpusView, namespace: Namespace, response: Response) -> None:
    """Look the response up by its id, and go to its end.

    One that was evicted while it grew starts over once. After that, its rest gets a new id.
    """
    was_stored = response.header != 0
    response.header = headers.find_header(corpus, namespace, response.id)
    if response.header:
        response.first_block, response.length = 0, response.former_len
        pin = headers.marks_at(corpus, response.header) & IS_PINNED
        response.marks = response.marks & ~IS_PINNED | pin
        response.last_position = response.header + HEADER_CELLS - 1
        position = blocks.next_position(corpus, response.last_position)
        while blocks.read_any_token(corpus, position) != NO_VALUE:
            response.last_position = position
            response.length += 1
            position = blocks.next_position(corpus, position)
    elif was_stored:
        is_long = response.length > (corpus.block_count << BLOCK_SHIFT) // _RESTART_DIVISOR
        if is_long or response.was_restarted:
            response.id = add_multiply(response.id, 1, MULTIPLIER) & ID_MASK
            response.former_len = response.length
        response.length, response.was_restarted = response.former_len, True


@kernel
def _append(
    writer: Writer,
    namespace: Namespace,
    response: Response,
    tokens: Int32Array,
    start: int,
    count: int,
    context_len: int,
) -> None:
    """Write and count one slice. `tokens` has `context_len` of the response before `start`."""
    if response.header == 0:
        _begin_response(writer, namespace, response)
    after, earlier = response.last_position, response.length - response.former_len
    if context_len < min(earlier, CONTEXT_LEN_MAX):
        earlier = read_context(writer, after)
        copy_words(tokens, start, writer.text, CONTEXT_LEN_MAX, count)
        tokens, start = words(text_of(writer)), CONTEXT_LEN_MAX
    for index in range(count):
        write_value(writer, namespace, response, TOKEN, tokens[start + index])
        writer.scratch.positions[index] = response.last_position
    writer.table.is_kept, writer.table.is_recounting = response.is_kept, False
    count_written(writer, namespace, tokens, start, count, earlier)
    _add_to_journal(writer, response, after)
    response.length += count
    # Expiry waits for no writer, so one that was held up since its check cleans up after itself.
    if _has_expired(writer.corpus, response.began_ms) and not response.marks & IS_PINNED:
        uncount_slice(writer.table, writer.scratch, tokens, start, count, earlier)
        for index in range(count):
            blocks.write_at(writer.corpus, writer.scratch.positions[index], TOKEN, NO_VALUE)


@kernel
def _begin_response(writer: Writer, namespace: Namespace, response: Response) -> None:
    corpus = writer.corpus
    if not _take_spare(writer, namespace, response):
        response.last_position = response.first_block = response.blocks = 0
        for index in range(NAME_SIZE_WORD, namespace.size):
            write_value(writer, namespace, response, META, namespace.words[index])
    while CELL_MASK - HEADER_CELLS < response.last_position & CELL_MASK < CELL_MASK:
        write_value(writer, namespace, response, TOKEN, NO_VALUE)  # A header must not span blocks.
    _advance(writer, namespace, response)
    header = response.header = response.last_position
    response.last_position += HEADER_CELLS - 1
    headers.write_header(corpus, header, response.id, response.began_ms, response.marks & ~FINISHED)
    headers.add_to_directory(corpus, header, 0)
    _update_is_kept(corpus, namespace, response)
    blocks.flag_block(corpus, header >> BLOCK_SHIFT)


@inlined_kernel
def _advance(writer: Writer, namespace: Namespace, response: Response) -> None:
    if response.last_position == 0 or response.last_position & CELL_MASK == CELL_MASK:
        _enter_next_block(writer, namespace, response)
    else:
        response.last_position += 1


@kernel
def _enter_next_block(writer: Writer, namespace: Namespace, response: Response) -> None:
    corpus, previous = writer.corpus, response.last_position >> BLOCK_SHIFT
    block = blocks.take_block(corpus)
    for index in range(KEY_WORDS):
        blocks.write(corpus, block, index, TOKEN, namespace.words[index])
    blocks.write(corpus, block, layout.TO_PREVIOUS, TOKEN if previous else META, previous)
    ordinal = shares.charge_block(corpus, namespace, block, response.marks & IS_PINNED != 0)
    blocks.write(corpus, block, layout.ORDINAL, TOKEN, ordinal)
    if previous == 0:
        response.first_block = block
    elif not blocks.try_link(corpus, previous, block):
        # Two writers may store one response, as when it is resent. They then write the same cells.
        shares.release_block(corpus, block, writer.namespace)
        blocks.refresh(corpus)
        block = blocks.linked_block(corpus, previous, layout.TO_NEXT) or block
    blocks.flag_block(corpus, block)
    response.last_position = (block << BLOCK_SHIFT) + layout.FIRST_VALUE
    response.blocks += 1
    _update_is_kept(corpus, namespace, response)


@kernel
def _update_is_kept(corpus: CorpusView, namespace: Namespace, response: Response) -> None:
    address = shares.find_account(corpus, namespace)
    response.is_kept = response.marks & IS_PINNED != 0
    if shares.is_within_share(corpus, address):
        # A large tenant that is alone gains nothing by protecting its older table entries.
        is_small = struct_at(shares.Account, address).blocks <= corpus.block_count // _SMALL_DIVISOR
        response.is_kept |= is_small or control_of(corpus).tenants > 1


@kernel
def _leave_spare(writer: Writer, namespace: Namespace, response: Response) -> None:
    """Offer the rest of the chain for reuse. Only the writer that set FINISHED may call this."""
    is_full = response.blocks >= PACKED_BLOCKS and response.last_position & CELL_MASK >= _FULL_CELL
    if response.first_block == 0 or is_full or response.blocks >= 2 * PACKED_BLOCKS:
        return
    writer.spare_count += 1
    key, spare = _spare_key(namespace, response), writer.spares[writer.spare_count % SPARES_MAX]
    spare.serial, spare.below = writer.spare_count, writer.spare_stacks[key % SPARES_MAX]
    spare.key, spare.header, spare.tombstones_seen = key, response.header, response.tombstones_seen
    spare.first_block, spare.blocks = response.first_block, response.blocks
    spare.last_position = response.last_position
    writer.spare_stacks[key % SPARES_MAX] = spare.serial


@kernel
def _take_spare(writer: Writer, namespace: Namespace, response: Response) -> bool:
    corpus, key, above = writer.corpus, _spare_key(namespace, response), 0
    serial = writer.spare_stacks[key % SPARES_MAX]
    for _ in range(_SPARES_SEARCHED):
        spare = writer.spares[serial % SPARES_MAX]
        if serial == 0 or spare.serial != serial:
            break
        if spare.key != key:
            above, serial = serial, spare.below
            continue
        serial = spare.below
        if above:
            writer.spares[above % SPARES_MAX].below = serial
        else:
            writer.spare_stacks[key % SPARES_MAX] = serial
        is_young = spare.first_block >= corpus.block_limit - corpus.block_count // _YOUNG_DIVISOR
        if not (is_young and headers.is_live(corpus, spare.header)):
            continue
        # A chain whose last response has expired or been forgotten is about to be wiped.
        began_ms = headers.began_ms_at(corpus, spare.header)
        will_be_wiped = _must_be_erased(corpus, namespace, began_ms, spare.tombstones_seen)
        is_ours = blocks.has_key(corpus, namespace, spare.last_position >> BLOCK_SHIFT)
        if is_ours and (response.marks & IS_PINNED or not will_be_wiped):
            response.first_block, response.blocks = spare.first_block, spare.blocks
            response.last_position = spare.last_position
            return True
    return False


@kernel
def _spare_key(namespace: Namespace, response: Response) -> int:
    return shares.short_key(namespace) ^ response.marks & IS_PINNED


@kernel
def _has_expired(corpus: CorpusView, began_ms: int) -> bool:
    return bool(began_ms <= load_acquire(control_of(corpus), "expired_until_ms"))


@kernel
def _must_be_erased(corpus: CorpusView, namespace: Namespace, began_ms: int, seen: int) -> bool:
    """Return whether an unpinned response has expired, or a tombstone past `seen` covers it."""
    return _has_expired(corpus, began_ms) or was_forgotten(corpus, namespace, began_ms, seen)


@kernel
def _add_to_journal(writer: Writer, response: Response, after: int) -> None:
    control = control_of(writer.corpus)
    if writer.is_journaled and control.has_journal:
        number = add(control, "journal_len", 1)
        entry = control.journal[number % layout.JOURNAL_LEN]
        offset = response.length - response.former_len
        entry.header_position, entry.after, entry.offset = response.header, after, offset
        entry.checksum = response.header + after + offset + number + 1
