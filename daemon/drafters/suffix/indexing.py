"""Keep a history's table up to date, and store a response's tokens in the corpus."""

from typing import Final

from ngramd.daemon.corpus.blocks import Namespace, refresh, resume_response, write_value
from ngramd.daemon.corpus.counting import SLICE_LEN, Tally, count_response_start, count_slice
from ngramd.daemon.corpus.layout import BLOCK_SHIFT, BUCKET_BYTES, CorpusView
from ngramd.daemon.corpus.table import Table, salt_table
from ngramd.daemon.drafters.suffix.sources import CORPUS, Sources
from ngramd.daemon.drafters.suffix.state import HistoryIndex, SuffixRequest
from ngramd.shm.limits import HISTORY_LEN_MAX
from ngramd.shm.native.arithmetic import LOW_32_BITS
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import free, malloc
from ngramd.shm.native.memory import Int32Array, clear

_TOKENS_PER_BUCKET: Final = 2.75  # In a new table.
_TOKENS_PER_BUCKET_MAX: Final = 4  # Then it is replaced.
_RESPONSE_LEN_PLANNED: Final = 512
_BUCKETS_CLEARED_AT_ONCE: Final = 256  # Touching a large table's every page would hold up a step.


@kernel
def index_bytes(index: HistoryIndex) -> int:
    return index.table.bucket_count * BUCKET_BYTES


@kernel
def needs_table(index: HistoryIndex, history_len: int) -> bool:
    return history_len > index.table.bucket_count * _TOKENS_PER_BUCKET_MAX


@kernel
def uncounted_len(index: HistoryIndex, history_len: int) -> int:
    return history_len if needs_table(index, history_len) else history_len - index.length


@kernel
def replace_table(index: HistoryIndex, planned_len: int, bytes_max: int) -> bool:
    """Start again with an empty table. False, with the old one kept, if memory ran out."""
    bucket_count = int((planned_len + _RESPONSE_LEN_PLANNED) / _TOKENS_PER_BUCKET)
    size_bytes = bucket_count * BUCKET_BYTES
    allocation = malloc(size_bytes + BUCKET_BYTES) if size_bytes <= bytes_max else 0
    if allocation == 0:
        return False
    drop_table(index)
    index.allocation = allocation
    index.table.buckets = (allocation + BUCKET_BYTES - 1) & -BUCKET_BYTES
    index.table.bucket_count = bucket_count
    index.table.lifetime = HISTORY_LEN_MAX
    return True


@kernel
def drop_table(index: HistoryIndex) -> None:
    free(index.allocation)
    index.allocation = index.table.bucket_count = index.buckets_cleared = index.length = 0


@kernel
def extend_table(index: HistoryIndex, tally: Tally, tokens: Int32Array, length: int) -> None:
    """Do a few microseconds' work towards having all `length` tokens counted."""
    table = index.table
    if index.buckets_cleared < table.bucket_count:
        count = min(table.bucket_count - index.buckets_cleared, _BUCKETS_CLEARED_AT_ONCE)
        clear(table.buckets + index.buckets_cleared * BUCKET_BYTES, count * BUCKET_BYTES)
        index.buckets_cleared += count
        return
    start, count = index.length, min(length - index.length, SLICE_LEN)
    for offset in range(count):
        tally.positions[offset] = start + offset
    table.position_limit = start + count
    count_slice(table, tally, tokens, start, count, start)
    index.length += count


@kernel
def aim_at_corpus(table: Table, corpus: CorpusView, namespace: Namespace) -> None:
    refresh(corpus)
    table.buckets = corpus.buckets
    table.bucket_count = corpus.bucket_count
    table.position_limit = corpus.block_limit << BLOCK_SHIFT
    table.lifetime = corpus.block_count << BLOCK_SHIFT
    salt_table(table, namespace.words[0] << 32 | namespace.words[1] & LOW_32_BITS)


@kernel
def store_tokens(
    sources: Sources,
    tally: Tally,
    request: SuffixRequest,
    tokens: Int32Array,
    start: int,
    stop: int,
) -> None:
    """Add these tokens to the request's response, whose earlier ones lie just before them."""
    corpus, table = sources.corpus, sources.tables[CORPUS]
    namespace, response = request.namespace, request.response
    for first in range(start, stop, SLICE_LEN):
        count = min(stop - first, SLICE_LEN)
        resume_response(corpus, namespace, response)
        for offset in range(count):
            write_value(corpus, namespace, response, tokens[first + offset])
            tally.positions[offset] = response.last_position
        aim_at_corpus(table, corpus, namespace)
        count_slice(table, tally, tokens, first, count, response.length)
        count_response_start(table, tally, count, response.length)
        response.length += count
