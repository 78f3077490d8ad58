"""Count a batch of new tokens into a table.

A token is counted after its shortest context, and after each longer one for as long as the shorter
had been seen before: a context that is new already leads to the one place where it occurred. If
even the last two tokens are new, the looser kinds of context are counted instead.

The batch goes through one kind of context at a time, so that its cache misses overlap.
"""

from typing import Annotated, Final

from ngramd.daemon.arithmetic import add_multiply
from ngramd.daemon.suffix.table import (
    Table,
    bucket_address,
    count_successor,
    successor_key,
    token_tag,
)
from ngramd.daemon.suffix.window import (
    AFTER_NEW_TOKEN_HASH,
    CONTEXT_LEN_MAX,
    GAPPED_LEN,
    LEAD_LEN,
    LEVELS,
    Window,
    gapped_hash,
    level_hash,
    level_len,
    open_window,
    push,
    start_hash,
)
from ngramd.daemon.vectors import lowest_bit
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array, prefetch
from ngramd.shm.structs import Struct, struct

BATCH_LEN: Final = 64  # A set of a batch's tokens is a mask in one word.


@struct
class Batch(Struct):
    window: Window
    positions: Annotated[list[int], BATCH_LEN]  # The caller fills these.
    tags: Annotated[list[int], BATCH_LEN]
    # For the kind of context in hand.
    buckets: Annotated[list[int], BATCH_LEN]
    keys: Annotated[list[int], BATCH_LEN]


@kernel
def count_batch(
    table: Table, batch: Batch, tokens: Int32Array, start: int, count: int, earlier_len: int
) -> None:
    """Only the `earlier_len` tokens before `start` may serve as context."""
    window = batch.window
    open_window(window, tokens, start, CONTEXT_LEN_MAX)
    for offset in range(count):
        token = tokens[start + offset]
        push(window, token)
        batch.tags[offset] = token_tag(token)
    chosen = ~_from_offset(count)
    new = unpaired = 0
    for level in range(LEVELS):
        chosen &= _from_offset(level_len(level) - earlier_len)
        rest = chosen
        while rest:
            offset, rest = _pop(rest)
            _aim(table, batch, offset, level_hash(window, LEAD_LEN + offset, level))
        unseen = chosen ^ _count(table, batch, chosen)
        chosen ^= unseen
        unpaired |= unseen if level <= 1 else 0
        new = unseen if level == 0 else new
    rest = new
    while rest:
        offset, rest = _pop(rest)
        _aim(table, batch, offset, AFTER_NEW_TOKEN_HASH)
    _count(table, batch, new)
    rest = unpaired = unpaired & _from_offset(GAPPED_LEN - earlier_len)
    while rest:
        offset, rest = _pop(rest)
        _aim(table, batch, offset, gapped_hash(window, LEAD_LEN + offset))
    _count(table, batch, unpaired)


@kernel
def count_response_start(table: Table, batch: Batch, count: int, earlier_len: int) -> None:
    """After `count_batch`, for tokens that have only `earlier_len` of their response before."""
    chosen = 0
    for offset in range(max(0, 1 - earlier_len), min(count, CONTEXT_LEN_MAX + 1 - earlier_len)):
        context = start_hash(batch.window, LEAD_LEN + offset, earlier_len + offset)
        _aim(table, batch, offset, context)
        chosen |= 1 << offset
    _count(table, batch, chosen)


@kernel
def _aim(table: Table, batch: Batch, offset: int, context: int) -> None:
    key = successor_key(table, context, batch.tags[offset])
    address = bucket_address(table, context)
    prefetch(address)
    batch.keys[offset], batch.buckets[offset] = key, address


@kernel
def _count(table: Table, batch: Batch, chosen: int) -> int:
    """Return those whose context had been seen."""
    seen, end, lifetime = 0, table.end, table.lifetime
    while chosen:
        offset, chosen = _pop(chosen)
        address, key, position = batch.buckets[offset], batch.keys[offset], batch.positions[offset]
        seen |= int(count_successor(address, key, position, end, lifetime)) << offset
    return seen


@kernel
def _pop(mask: int) -> tuple[int, int]:
    return lowest_bit(mask) & (BATCH_LEN - 1), mask & add_multiply(mask, -1, 1)


@kernel
def _from_offset(offset: int) -> int:
    return 0 if offset >= BATCH_LEN else -1 << max(offset, 0)
