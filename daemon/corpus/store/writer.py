"""What a process needs to write to the corpus, and the counting of what it has written."""

import ctypes
from typing import Annotated, Final

from ngramd.daemon.corpus.index import counting
from ngramd.daemon.corpus.index.contexts import CONTEXT_LEN_MAX
from ngramd.daemon.corpus.index.table import Table, salt_table
from ngramd.daemon.corpus.store.blocks import (
    NO_VALUE,
    look_at,
    next_position,
    previous_position,
    read_key,
    refresh,
)
from ngramd.daemon.corpus.store.headers import HEADER_CELLS
from ngramd.daemon.corpus.store.layout import BLOCK_SHIFT, TOKEN, CorpusView
from ngramd.daemon.corpus.store.shares import short_key
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array, Span, address_of, clear, words
from ngramd.shm.native.structs import WORD_BYTES, Int32, Struct, struct

SPARES_MAX: Final = 4096
_COUNT_SCRATCH_BYTES: Final = ctypes.sizeof(counting.CountScratch)


@struct
class Spare(Struct):
    """The end of a short chain, where another response of its namespace may begin."""

    serial: int
    below: int  # The serial of the next in its stack.
    key: int
    head: int  # Of the chain's last response.
    tombstones_seen: int
    first_block: int
    blocks: int
    last_position: int


@struct
class Writer(Struct):
    """One process's. Any number may write at once."""

    count_scratch: counting.CountScratch
    corpus: CorpusView
    table: Table
    is_journaled: bool
    stuck_beat: int  # The sweeper's, plus 1, when it was last waited for in vain.
    namespace: Namespace  # Scratch, for a block's key.
    text_span: Span
    text: Annotated[list[Int32], CONTEXT_LEN_MAX + counting.SLICE_LEN]
    spare_count: int  # Ever.
    spare_stacks: Annotated[list[int], SPARES_MAX]  # By key: the serial of the topmost.
    spares: Annotated[list[Spare], SPARES_MAX]


@kernel
def aim_at_corpus(table: Table, corpus: CorpusView, namespace: Namespace) -> None:
    refresh(corpus)
    table.buckets = corpus.buckets
    table.bucket_count, table.is_shared = corpus.bucket_count, True
    table.position_limit = corpus.block_limit << BLOCK_SHIFT
    table.lifetime = (corpus.block_limit - corpus.block_floor) << BLOCK_SHIFT
    salt_table(table, short_key(namespace))


@kernel
def text_of(writer: Writer) -> Span:
    """Room for a slice, from CONTEXT_LEN_MAX on, after its context."""
    writer.text_span.address, writer.text_span.size = address_of(writer.text), len(writer.text)
    return writer.text_span


@kernel
def read_context(writer: Writer, last_position: int) -> int:
    """Put a response's tokens up to this one before the slice in `text_of`. Return how many."""
    for count in range(CONTEXT_LEN_MAX):
        kind, token = look_at(writer.corpus, last_position)
        if kind != TOKEN or token == NO_VALUE:
            return count
        writer.text[CONTEXT_LEN_MAX - 1 - count] = token
        last_position = previous_position(writer.corpus, last_position)
    return CONTEXT_LEN_MAX


@kernel
def count_written(
    writer: Writer, namespace: Namespace, tokens: Int32Array, start: int, count: int, earlier: int
) -> None:
    """The tally has their positions. `earlier` tokens of their response lie before them."""
    aim_at_corpus(writer.table, writer.corpus, namespace)
    counting.count_slice(writer.table, writer.count_scratch, tokens, start, count, earlier)
    counting.count_response_start(writer.table, writer.count_scratch, count, earlier)


@kernel
def uncount_response(writer: Writer, head: int) -> None:
    """Take a response out of the table, whose entries would give most of its text away."""
    corpus, text = writer.corpus, words(text_of(writer))
    read_key(corpus, head >> BLOCK_SHIFT, writer.namespace)
    aim_at_corpus(writer.table, corpus, writer.namespace)
    last_position, count = head + HEADER_CELLS - 1, counting.SLICE_LEN
    while count == counting.SLICE_LEN:
        earlier, count = read_context(writer, last_position), 0
        while count < counting.SLICE_LEN:
            position = next_position(corpus, last_position)
            kind, token = look_at(corpus, position)
            if kind != TOKEN or token == NO_VALUE:
                break
            text[CONTEXT_LEN_MAX + count], writer.count_scratch.positions[count] = token, position
            last_position, count = position, count + 1
        counting.uncount_slice(
            writer.table, writer.count_scratch, text, CONTEXT_LEN_MAX, count, earlier
        )


@kernel
def wipe_scratch(writer: Writer) -> None:
    """Zero the tokens that the writer last had in hand."""
    clear(address_of(writer.count_scratch), _COUNT_SCRATCH_BYTES)
    clear(address_of(writer.text), len(writer.text) * WORD_BYTES)
