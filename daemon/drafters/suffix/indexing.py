"""Keep the count table of a request's history up to date.

A step's few new tokens are counted after its reply, and its draft scans them instead. What is
counted, and in which slices, depends only on the steps, so a draft does not depend on timing.
"""

from typing import Final

from ngramd.daemon.corpus.index.counting import SLICE_LEN, CountScratch, count_slice
from ngramd.daemon.corpus.index.table import Table
from ngramd.daemon.corpus.store.layout import BUCKET_BYTES
from ngramd.shm.limits import HISTORY_LEN_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import explicit_bzero, free, malloc
from ngramd.shm.native.memory import clear, words
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.native.token_buffer import TokenBuffer

_TOKENS_PER_BUCKET: Final = 2.75  # A new table is sized for this load.
_TOKENS_PER_BUCKET_MAX: Final = 4  # A fuller table is replaced.
_RESPONSE_LEN_PLANNED: Final = 512
_RECENT_LEN_MAX: Final = 32  # More new tokens than this are counted before the draft.
_BUCKETS_CLEARED_AT_ONCE: Final = 256  # Touching a large table's every page would hold up a step.


@struct
class HistoryIndex(Struct):
    table: Table
    allocation: int  # The address to free. The buckets start at the next cache line.
    length: int  # The history's tokens up to here are counted.
    buckets_cleared: Int32
    settled_len: Int32  # The history's length at the last draft, or else the prompt's.


@kernel
def index_bytes(index: HistoryIndex) -> int:
    return index.table.bucket_count * BUCKET_BYTES


@kernel
def uncounted_len(index: HistoryIndex, history_len: int) -> int:
    """Return how many of the tokens that a draft expects in the table are not counted yet."""
    due_len = _due_len(index, history_len)
    return due_len if _needs_table(index, due_len) else due_len - index.length


@kernel
def is_worth_counting(index: HistoryIndex, history_len: int) -> bool:
    """Return whether there are tokens to count between steps."""
    # Wait for a whole slice, or a draft would depend on how its prompt was split into chunks.
    has_whole_slice = history_len - index.length >= SLICE_LEN
    return has_whole_slice or index.length < index.settled_len <= history_len


@kernel
def extend_table(
    index: HistoryIndex,
    scratch: CountScratch,
    history: TokenBuffer,
    planned_len: int,
    granted_bytes: int,
) -> int:
    """Do a few microseconds' work towards counting the history. Return 0, or the bytes it needs."""
    table, due_len = index.table, _due_len(index, history.length)
    if index.length < index.settled_len:
        due_len = min(due_len, index.settled_len)
    if _needs_table(index, due_len):
        return _replace_table(index, max(due_len, planned_len), granted_bytes)
    if index.buckets_cleared < table.bucket_count:
        count = min(table.bucket_count - index.buckets_cleared, _BUCKETS_CLEARED_AT_ONCE)
        clear(table.buckets + index.buckets_cleared * BUCKET_BYTES, count * BUCKET_BYTES)
        index.buckets_cleared += count
        return 0
    start, count = index.length, min(due_len - index.length, SLICE_LEN)
    for offset in range(count):
        scratch.positions[offset] = start + offset
    table.position_limit = start + count
    count_slice(table, scratch, words(history.span), start, count, start)
    index.length += count
    return 0


@kernel
def drop_table(index: HistoryIndex) -> None:
    """Zero and free the table. Its entries reveal most of a response, which may be forgotten."""
    explicit_bzero(index.table.buckets, index.buckets_cleared * BUCKET_BYTES)
    free(index.allocation)
    index.allocation = index.table.bucket_count = index.buckets_cleared = index.length = 0


@kernel
def _due_len(index: HistoryIndex, history_len: int) -> int:
    is_recent = 0 <= history_len - index.settled_len <= _RECENT_LEN_MAX
    return index.settled_len if is_recent else history_len


@kernel
def _needs_table(index: HistoryIndex, history_len: int) -> bool:
    return history_len > index.table.bucket_count * _TOKENS_PER_BUCKET_MAX


@kernel
def _replace_table(index: HistoryIndex, planned_len: int, granted_bytes: int) -> int:
    """Switch to a larger, empty table and return 0, or keep this one and return the bytes due."""
    bucket_count = int((planned_len + _RESPONSE_LEN_PLANNED) / _TOKENS_PER_BUCKET)
    growth_bytes = bucket_count * BUCKET_BYTES - index_bytes(index)
    allocation = malloc((bucket_count + 1) * BUCKET_BYTES) if growth_bytes <= granted_bytes else 0
    if allocation == 0:
        return growth_bytes
    drop_table(index)
    index.allocation = allocation
    index.table.buckets = (allocation + BUCKET_BYTES - 1) & -BUCKET_BYTES
    index.table.bucket_count = bucket_count
    index.table.lifetime = HISTORY_LEN_MAX
    return 0
