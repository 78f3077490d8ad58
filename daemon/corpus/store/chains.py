"""Write a response into a chain: a new one, or the room that a short one has left."""

from typing import Final

from ngramd.daemon.corpus.deletion.tombstones import was_forgotten
from ngramd.daemon.corpus.store import headers, layout, shares
from ngramd.daemon.corpus.store.ages import flag_block
from ngramd.daemon.corpus.store.blocks import (
    CELL_MASK,
    NO_VALUE,
    has_key,
    header_of,
    link_on,
    linked_block,
    look_at,
    next_position,
    refresh,
    take_block,
    write,
)
from ngramd.daemon.corpus.store.writer import SPARES_MAX, Writer
from ngramd.shm.namespaces import KEY_WORDS, NAME_SIZE_WORD, Namespace
from ngramd.shm.native.atomics import load_acquire
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import struct_at
from ngramd.shm.native.structs import Struct, struct

# A chain is dropped whole. So from this length on it takes another response only to fill its last
# block, and from twice this length none.
PACKED_BLOCKS: Final = 4
_FULL_CELL: Final = 48
_YOUNG_PARTS: Final = 8  # Nor does one that began more than one of so many parts of a lap ago.
_SPARES_SEARCHED: Final = 8


@struct
class Response(Struct):
    """A response, and its writer's place in it. Its writer fills the first three."""

    id: int
    began_ms: int
    marks: int
    head: int  # 0 until it has been begun or found.
    last_position: int
    length: int  # Of its tokens, so many are stored,
    skipped_len: int  # of which these were under a former id.
    tombstones_seen: int
    first_block: int  # 0 if its writer did not begin it.
    blocks: int  # Of its chain.
    is_closed: bool  # It is finished, forgotten or expired.
    is_kept: bool
    was_restarted: bool


@kernel
def begin_response(writer: Writer, namespace: Namespace, response: Response) -> None:
    corpus = writer.corpus
    if not _take_spare(writer, namespace, response):
        response.last_position = response.first_block = response.blocks = 0
        for index in range(NAME_SIZE_WORD, namespace.size):
            write_value(writer, namespace, response, layout.NOTE, namespace.words[index])
    while CELL_MASK - headers.HEADER_CELLS < response.last_position & CELL_MASK < CELL_MASK:
        write_value(writer, namespace, response, layout.TOKEN, NO_VALUE)
    _move_on(writer, namespace, response)
    response.head = response.last_position
    response.last_position += headers.HEADER_CELLS - 1
    headers.write_header(
        corpus, response.head, response.id, response.began_ms, response.marks & ~headers.FINISHED
    )
    headers.list_header(corpus, response.head, 0)
    _judge_share(corpus, namespace, response)
    flag_block(corpus, response.head >> layout.BLOCK_SHIFT)


@kernel
def go_to_end(corpus: layout.CorpusView, response: Response) -> None:
    """Of a response whose head was found."""
    response.first_block, response.length = 0, response.skipped_len
    response.marks = (
        response.marks & ~headers.IS_PINNED
        | headers.marks_at(corpus, response.head) & headers.IS_PINNED
    )
    response.last_position = response.head + headers.HEADER_CELLS - 1
    while True:
        position = next_position(corpus, response.last_position)
        kind, token = look_at(corpus, position)
        if kind != layout.TOKEN or token == NO_VALUE:
            return
        response.last_position = position
        response.length += 1


@inlined_kernel
def write_value(
    writer: Writer, namespace: Namespace, response: Response, kind: int, value: int
) -> None:
    _move_on(writer, namespace, response)
    position = response.last_position
    write(writer.corpus, position >> layout.BLOCK_SHIFT, position & CELL_MASK, kind, value)


@kernel
def leave_spare(writer: Writer, namespace: Namespace, response: Response) -> None:
    """Only who marked the response as finished may."""
    is_full = response.blocks >= PACKED_BLOCKS and response.last_position & CELL_MASK >= _FULL_CELL
    if response.first_block == 0 or is_full or response.blocks >= 2 * PACKED_BLOCKS:
        return
    writer.spare_count += 1
    key, spare = _spare_key(namespace, response), writer.spares[writer.spare_count % SPARES_MAX]
    spare.serial, spare.below = writer.spare_count, writer.spare_stacks[key % SPARES_MAX]
    spare.key, spare.head, spare.tombstones_seen = key, response.head, response.tombstones_seen
    spare.first_block, spare.blocks = response.first_block, response.blocks
    spare.last_position = response.last_position
    writer.spare_stacks[key % SPARES_MAX] = spare.serial


@kernel
def has_expired(corpus: layout.CorpusView, began_ms: int) -> bool:
    """Return whether a response that is not pinned has expired."""
    return bool(began_ms <= load_acquire(header_of(corpus), "expired_until_ms"))


@kernel
def has_lapsed(
    corpus: layout.CorpusView, namespace: Namespace, began_ms: int, tombstones_seen: int
) -> bool:
    """Whether a response that is not pinned has expired or been forgotten."""
    return has_expired(corpus, began_ms) or was_forgotten(
        corpus, namespace, began_ms, tombstones_seen
    )


@kernel
def _spare_key(namespace: Namespace, response: Response) -> int:
    return shares.short_key(namespace) ^ response.marks & headers.IS_PINNED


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
        is_young = spare.first_block >= corpus.block_limit - corpus.block_count // _YOUNG_PARTS
        if not (is_young and headers.is_live(corpus, spare.head)):
            continue
        # A chain whose last response has lapsed is about to be wiped.
        is_doomed = has_lapsed(
            corpus, namespace, headers.began_ms_at(corpus, spare.head), spare.tombstones_seen
        )
        is_ours = has_key(corpus, namespace, spare.last_position >> layout.BLOCK_SHIFT)
        if is_ours and (response.marks & headers.IS_PINNED or not is_doomed):
            response.first_block, response.blocks = spare.first_block, spare.blocks
            response.last_position = spare.last_position
            return True
    return False


@inlined_kernel
def _move_on(writer: Writer, namespace: Namespace, response: Response) -> None:
    if response.last_position == 0 or response.last_position & CELL_MASK == CELL_MASK:
        _enter_next_block(writer, namespace, response)
    else:
        response.last_position += 1


@kernel
def _enter_next_block(writer: Writer, namespace: Namespace, response: Response) -> None:
    """Two may write one response, as when it is sent again. They then write the same cells."""
    corpus, previous = writer.corpus, response.last_position >> layout.BLOCK_SHIFT
    block = take_block(corpus)
    for index in range(KEY_WORDS):
        write(corpus, block, index, layout.TOKEN, namespace.words[index])
    write(corpus, block, layout.TO_PREVIOUS, layout.TOKEN if previous else layout.NOTE, previous)
    ordinal = shares.charge_block(corpus, namespace, block, response.marks & headers.IS_PINNED != 0)
    write(corpus, block, layout.ORDINAL, layout.TOKEN, ordinal)
    if previous == 0:
        response.first_block = block
    elif not link_on(corpus, previous, block):
        shares.give_up_block(corpus, block, writer.namespace)
        refresh(corpus)
        block = linked_block(corpus, previous, layout.TO_NEXT) or block
    flag_block(corpus, block)
    response.last_position = (block << layout.BLOCK_SHIFT) + layout.FIRST_VALUE
    response.blocks += 1
    _judge_share(corpus, namespace, response)


@kernel
def _judge_share(corpus: layout.CorpusView, namespace: Namespace, response: Response) -> None:
    """A large tenant that is alone gains nothing by holding on to its older entries."""
    address = shares.find_account(corpus, namespace)
    response.is_kept = response.marks & headers.IS_PINNED != 0
    if shares.is_within_share(corpus, address):
        is_small = struct_at(shares.Account, address).blocks <= corpus.block_count // _YOUNG_PARTS
        response.is_kept |= is_small or header_of(corpus).tenants > 1
