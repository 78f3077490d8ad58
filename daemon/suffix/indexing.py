"""Count new tokens into a history's table, and store a response's in the corpus.

A token is counted after its shortest context, and after each longer one for as long as the shorter
had been seen before. A context that is new already leads to the one place where it occurred.
"""

from typing import Final

from ngramd.daemon.arithmetic import LOW_32_BITS
from ngramd.daemon.corpus.blocks import Namespace, refresh, resume_response, write_value
from ngramd.daemon.corpus.layout import BLOCK_SHIFT, BUCKET_BYTES, CorpusView
from ngramd.daemon.suffix.sources import CORPUS, Sources
from ngramd.daemon.suffix.state import HistoryIndex, SuffixRequest
from ngramd.daemon.suffix.table import Table, bucket_address, count_successor, salt_table
from ngramd.daemon.suffix.window import (
    CONTEXT_LEN_MAX,
    LEAD_LEN,
    LEVELS,
    Window,
    context_hash,
    context_len,
    open_window,
    push,
    start_hash,
)
from ngramd.shm.limits import HISTORY_LEN_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import free, malloc
from ngramd.shm.native.memory import Int32Array, clear, prefetch

BATCH_LEN: Final = 64  # Tokens that are counted at once.
_TOKENS_PER_BUCKET: Final = 2.25  # In a new table.
_TOKENS_PER_BUCKET_MAX: Final = 3.5  # Then it is replaced.
_RESPONSE_LEN_PLANNED: Final = 512
_BUCKETS_CLEARED_AT_ONCE: Final = 256  # Touching a large table's every page would hold up a step.
_PREFETCH_DISTANCE: Final = 6  # In tokens.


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
def extend_table(index: HistoryIndex, window: Window, tokens: Int32Array, length: int) -> None:
    """Do about a microsecond's work towards having all `length` tokens counted."""
    table = index.table
    if index.buckets_cleared < table.bucket_count:
        count = min(table.bucket_count - index.buckets_cleared, _BUCKETS_CLEARED_AT_ONCE)
        clear(table.buckets + index.buckets_cleared * BUCKET_BYTES, count * BUCKET_BYTES)
        index.buckets_cleared += count
        return
    start, count = index.length, min(length - index.length, BATCH_LEN)
    _load_batch(table, window, tokens, start, count)
    for offset in range(count):
        table.end = start + offset + 1
        _count_token(table, window, offset, start + offset, start + offset)
    index.length += count


@kernel
def aim_at_corpus(table: Table, corpus: CorpusView, namespace: Namespace) -> None:
    refresh(corpus)
    table.buckets = corpus.buckets
    table.bucket_count = corpus.bucket_count
    table.end = corpus.end << BLOCK_SHIFT
    table.lifetime = corpus.block_count << BLOCK_SHIFT
    salt_table(table, namespace.words[0] << 32 | namespace.words[1] & LOW_32_BITS)


@kernel
def store_tokens(
    sources: Sources,
    window: Window,
    request: SuffixRequest,
    tokens: Int32Array,
    start: int,
    stop: int,
) -> None:
    """Add these tokens to the request's response, whose earlier ones lie just before them."""
    corpus, table = sources.corpus, sources.tables[CORPUS]
    namespace, response = request.namespace, request.response
    for first in range(start, stop, BATCH_LEN):
        count = min(stop - first, BATCH_LEN)
        resume_response(corpus, namespace, response)
        aim_at_corpus(table, corpus, namespace)
        _load_batch(table, window, tokens, first, count)
        for offset in range(count):
            token = tokens[first + offset]
            write_value(corpus, namespace, response, token)
            table.end = corpus.end << BLOCK_SHIFT
            _count_token(table, window, offset, response.last_position, response.length)
            if 0 < response.length <= CONTEXT_LEN_MAX:
                context = start_hash(window, LEAD_LEN + offset, response.length)
                count_successor(table, context, token, response.last_position)
            response.length += 1


@kernel
def _load_batch(table: Table, window: Window, tokens: Int32Array, start: int, count: int) -> None:
    open_window(window, tokens, start, CONTEXT_LEN_MAX)
    for offset in range(count):
        push(window, tokens[start + offset])
    for offset in range(min(count, _PREFETCH_DISTANCE)):
        _prefetch_buckets(table, window, LEAD_LEN + offset)


@kernel
def _prefetch_buckets(table: Table, window: Window, end: int) -> None:
    for level in range(LEVELS):
        prefetch(bucket_address(table, context_hash(window, end, context_len(level))))


@kernel
def _count_token(table: Table, window: Window, offset: int, position: int, len_max: int) -> None:
    end = LEAD_LEN + offset
    if end + _PREFETCH_DISTANCE < window.end:
        _prefetch_buckets(table, window, end + _PREFETCH_DISTANCE)
    for level in range(LEVELS):
        if context_len(level) > len_max:
            break
        context = context_hash(window, end, context_len(level))
        if not count_successor(table, context, window.tokens[end], position):
            break
