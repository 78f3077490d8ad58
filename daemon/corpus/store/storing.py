"""Add a response's tokens to the corpus once, however often and by whomever they are brought."""

from typing import Final

from ngramd.daemon.corpus.deletion.tombstones import count_tombstones
from ngramd.daemon.corpus.index.contexts import CONTEXT_LEN_MAX
from ngramd.daemon.corpus.index.counting import SLICE_LEN, uncount_slice
from ngramd.daemon.corpus.store import blocks, chains, headers
from ngramd.daemon.corpus.store.eviction import is_short_of_room, make_room
from ngramd.daemon.corpus.store.layout import BLOCK_SHIFT, JOURNAL_LEN, TOKEN, CorpusView
from ngramd.daemon.corpus.store.writer import Writer, count_written, read_context, text_of
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.arithmetic import MULTIPLIER, add_multiply
from ngramd.shm.native.atomics import add
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array, copy_words, words
from ngramd.shm.wire.records import ID_MASK

_RESTARTED_PARTS: Final = 4  # One that takes more than one of so many parts of the ring is not.


@kernel
def store_tokens(
    writer: Writer,
    namespace: Namespace,
    response: chains.Response,
    tokens: Int32Array,
    first: int,
    stop: int,
    offset: int,
) -> int:
    """`tokens[first]` is the response's token number `offset`. Return how many were new.

    Tokens that would leave a gap are passed over. It stops early only if the sweeper is stuck.
    """
    stored = 0
    while True:
        locate(writer.corpus, namespace, response)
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
def finish_response(
    writer: Writer, namespace: Namespace, response: chains.Response, length: int
) -> None:
    """If all of its `length` tokens are stored."""
    corpus = writer.corpus
    locate(corpus, namespace, response)
    is_whole = response.head != 0 and response.length == length and not response.is_closed
    if is_whole and headers.add_mark(
        corpus, response.head, headers.FINISHED, ~response.marks & headers.SHARED
    ):
        add(blocks.header_of(corpus), "finishes", 1)
        _add_to_journal(writer, response, response.last_position, response.length)
        chains.leave_spare(writer, namespace, response)


@kernel
def locate(corpus: CorpusView, namespace: Namespace, response: chains.Response) -> None:
    """Learn how much of the response is stored, and whether it takes any more."""
    blocks.refresh(corpus)
    tombstones = count_tombstones(corpus)
    if (
        not response.marks & headers.IS_PINNED
    ):  # Those come from a loader, which has read the ledger.
        response.is_closed |= chains.has_lapsed(
            corpus, namespace, response.began_ms, response.tombstones_seen
        )
    response.tombstones_seen = tombstones
    if response.is_closed:
        return
    last_block = response.last_position >> BLOCK_SHIFT
    is_in_place = response.head != 0 and headers.is_live(corpus, response.head)
    if not (
        is_in_place
        and blocks.is_in_use(corpus, last_block)
        and blocks.has_key(corpus, namespace, last_block)
    ):
        _find_again(corpus, namespace, response)
    response.is_closed = (
        response.head != 0 and headers.marks_at(corpus, response.head) & headers.FINISHED != 0
    )


@kernel
def _find_again(corpus: CorpusView, namespace: Namespace, response: chains.Response) -> None:
    """One that was dropped while it grew starts over once. After that, its rest is another."""
    was_stored = response.head != 0
    response.head = headers.find_header(corpus, namespace, response.id)
    if response.head:
        chains.go_to_end(corpus, response)
    elif was_stored:
        is_long = response.length > (corpus.block_count << BLOCK_SHIFT) // _RESTARTED_PARTS
        if is_long or response.was_restarted:
            response.id = add_multiply(response.id, 1, MULTIPLIER) & ID_MASK
            response.skipped_len = response.length
        response.length, response.was_restarted = response.skipped_len, True


@kernel
def _append(
    writer: Writer,
    namespace: Namespace,
    response: chains.Response,
    tokens: Int32Array,
    start: int,
    count: int,
    context_len: int,
) -> None:
    """`context_len` of the response's tokens lie before `start`."""
    if response.head == 0:
        chains.begin_response(writer, namespace, response)
    after, earlier = response.last_position, response.length - response.skipped_len
    if context_len < min(earlier, CONTEXT_LEN_MAX):
        earlier = read_context(writer, after)
        copy_words(tokens, start, writer.text, CONTEXT_LEN_MAX, count)
        tokens, start = words(text_of(writer)), CONTEXT_LEN_MAX
    for place in range(count):
        chains.write_value(writer, namespace, response, TOKEN, tokens[start + place])
        writer.count_scratch.positions[place] = response.last_position
    writer.table.is_kept, writer.table.is_recounting = response.is_kept, False
    count_written(writer, namespace, tokens, start, count, earlier)
    _add_to_journal(writer, response, after, response.length)
    response.length += count
    # Expiry waits for no writer, so one that was held up since its check cleans up after itself.
    if (
        chains.has_expired(writer.corpus, response.began_ms)
        and not response.marks & headers.IS_PINNED
    ):
        uncount_slice(writer.table, writer.count_scratch, tokens, start, count, earlier)
        for place in range(count):
            position = writer.count_scratch.positions[place]
            blocks.write(
                writer.corpus,
                position >> BLOCK_SHIFT,
                position & blocks.CELL_MASK,
                TOKEN,
                blocks.NO_VALUE,
            )


@kernel
def _add_to_journal(writer: Writer, response: chains.Response, after: int, length: int) -> None:
    header = blocks.header_of(writer.corpus)
    if writer.is_journaled and header.has_journal:
        number = add(header, "journal_len", 1)
        entry = header.journal[number % JOURNAL_LEN]
        offset = length - response.skipped_len
        entry.head, entry.after, entry.offset = response.head, after, offset
        entry.checksum = response.head + after + offset + number + 1
