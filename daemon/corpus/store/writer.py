"""Hold a process's state for writing, and keep the n-gram table in step with the ring's tokens."""

from typing import Annotated, Final

from ngramd.daemon.corpus.index import counting
from ngramd.daemon.corpus.index.contexts import CONTEXT_LEN_MAX
from ngramd.daemon.corpus.index.table import Table, salt_table
from ngramd.daemon.corpus.store import blocks
from ngramd.daemon.corpus.store.headers import HEADER_CELLS
from ngramd.daemon.corpus.store.layout import BLOCK_SHIFT, CorpusView
from ngramd.daemon.corpus.store.shares import short_key
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array, Span, address_of, clear, clear_struct, words
from ngramd.shm.native.structs import WORD_BYTES, Int32, Struct, struct

SPARES_MAX: Final = 4096


@struct
class Spare(Struct):
    """A spare is the unused end of a short chain, where its namespace may begin a response."""

    serial: int
    below: int  # The serial of the next spare in its stack.
    key: int
    header: int  # The header of the chain's last response.
    tombstones_seen: int
    first_block: int
    blocks: int
    last_position: int


@struct
class Writer(Struct):
    """Each process that writes has its own writer. Any number may write at once."""

    scratch: counting.CountScratch
    corpus: CorpusView
    table: Table
    is_journaled: bool
    stuck_heartbeat: int  # The ring's heartbeat, plus 1, when a wait for its lock last timed out.
    namespace: Namespace  # Scratch, for a block's key.
    text_span: Span
    text: Annotated[list[Int32], CONTEXT_LEN_MAX + counting.SLICE_LEN]
    spare_count: int  # How many were ever left.
    spare_stacks: Annotated[list[int], SPARES_MAX]  # For each key, the serial of the top spare.
    spares: Annotated[list[Spare], SPARES_MAX]


@kernel
def aim_at_corpus(table: Table, corpus: CorpusView, namespace: Namespace) -> None:
    """Refresh the view, and point `table` at the namespace's entries in the corpus's table."""
    blocks.refresh(corpus)
    table.buckets = corpus.buckets
    table.bucket_count, table.is_shared = corpus.bucket_count, True
    table.position_limit = corpus.block_limit << BLOCK_SHIFT
    table.lifetime = (corpus.block_limit - corpus.oldest_block) << BLOCK_SHIFT
    salt_table(table, short_key(namespace))


@kernel
def text_of(writer: Writer) -> Span:
    """Return the writer's buffer, which holds a context and, from CONTEXT_LEN_MAX on, a slice."""
    writer.text_span.address, writer.text_span.size = address_of(writer.text), len(writer.text)
    return writer.text_span


@kernel
def read_context(writer: Writer, last_position: int) -> int:
    """Copy the tokens that end at this position into the buffer's context. Return how many."""
    for count in range(CONTEXT_LEN_MAX):
        token = blocks.read_any_token(writer.corpus, last_position)
        if token == blocks.NO_VALUE:
            return count
        writer.text[CONTEXT_LEN_MAX - 1 - count] = token
        last_position = blocks.previous_position(writer.corpus, last_position)
    return CONTEXT_LEN_MAX


@kernel
def count_written(
    writer: Writer, namespace: Namespace, tokens: Int32Array, start: int, count: int, earlier: int
) -> None:
    """Count a slice that follows `earlier` tokens of its response. Fill in its positions first."""
    aim_at_corpus(writer.table, writer.corpus, namespace)
    counting.count_slice(writer.table, writer.scratch, tokens, start, count, earlier)
    counting.count_response_start(writer.table, writer.scratch, count, earlier)


@kernel
def uncount_response(writer: Writer, header: int) -> None:
    """Take a response out of the table, whose entries would give most of its text away."""
    corpus, text = writer.corpus, words(text_of(writer))
    blocks.read_key(corpus, header >> BLOCK_SHIFT, writer.namespace)
    aim_at_corpus(writer.table, corpus, writer.namespace)
    last_position, count = header + HEADER_CELLS - 1, counting.SLICE_LEN
    while count == counting.SLICE_LEN:
        earlier, count = read_context(writer, last_position), 0
        while count < counting.SLICE_LEN:
            position = blocks.next_position(corpus, last_position)
            token = blocks.read_any_token(corpus, position)
            if token == blocks.NO_VALUE:
                break
            text[CONTEXT_LEN_MAX + count], writer.scratch.positions[count] = token, position
            last_position, count = position, count + 1
        counting.uncount_slice(writer.table, writer.scratch, text, CONTEXT_LEN_MAX, count, earlier)


@kernel
def wipe_scratch(writer: Writer) -> None:
    """Zero the writer's copies of the tokens that it last handled."""
    clear_struct(writer.scratch)
    clear(address_of(writer.text), len(writer.text) * WORD_BYTES)
