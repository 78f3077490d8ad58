"""Count a slice of new tokens into a table, or take one out again.

A token is counted after the last token, and after the last two if that one had been seen before.
Each longer context is counted only if the shorter has had another successor: until then the shorter
says it all. If even the last two tokens are new, the looser kinds of context are counted instead.

The slice goes through one kind of context at a time, so that its cache misses overlap.
"""

from typing import Annotated, Final

from ngramd.daemon.corpus.index import contexts
from ngramd.daemon.corpus.index.table import (
    Table,
    bucket_address,
    count_successor,
    remove_successor,
    successor_key,
    token_tag,
)
from ngramd.shm.native.arithmetic import add_multiply, lowest_bit
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import Int32Array, prefetch
from ngramd.shm.native.structs import Struct, struct

# Tokens indexed between two looks at the lanes. A set of them is a mask in one word.
SLICE_LEN: Final = 64
# For uncounting, the levels are followed by these kinds of context, and by any new token.
_GAPPED_KIND, _START_KIND = contexts.LEVELS, contexts.LEVELS + 1
_KINDS: Final = contexts.LEVELS + 3


@struct
class CountScratch(Struct):
    """Scratch for one slice."""

    window: contexts.Window
    positions: Annotated[list[int], SLICE_LEN]  # The caller fills these.
    tags: Annotated[list[int], SLICE_LEN]
    # For the kind of context in hand.
    buckets: Annotated[list[int], SLICE_LEN]
    keys: Annotated[list[int], SLICE_LEN]


@kernel
def count_slice(
    table: Table,
    count_scratch: CountScratch,
    tokens: Int32Array,
    start: int,
    count: int,
    earlier_len: int,
) -> None:
    """Only the `earlier_len` tokens before `start` may serve as context."""
    window = count_scratch.window
    _read_slice(count_scratch, tokens, start, count)
    chosen = ~_from_offset(count)
    new = unpaired = 0
    for level in range(contexts.LEVELS):
        chosen &= _from_offset(contexts.level_len(level) - earlier_len)
        rest = chosen
        while rest:
            offset, rest = _pop(rest)
            _aim(
                table,
                count_scratch,
                offset,
                contexts.level_hash(window, contexts.LEAD_LEN + offset, level),
            )
        seen, forked = _count(table, count_scratch, chosen)
        unpaired |= chosen ^ seen if level < contexts.SHORT_LEVELS else 0
        new = chosen ^ seen if level == 0 else new
        chosen = seen if level + 1 < contexts.SHORT_LEVELS else forked
        if chosen == 0:
            break
    rest = new
    while rest:
        offset, rest = _pop(rest)
        _aim(table, count_scratch, offset, contexts.AFTER_NEW_TOKEN_HASH)
    _count(table, count_scratch, new)
    rest = unpaired = unpaired & _from_offset(contexts.GAPPED_LEN - earlier_len)
    while rest:
        offset, rest = _pop(rest)
        _aim(table, count_scratch, offset, contexts.gapped_hash(window, contexts.LEAD_LEN + offset))
    _count(table, count_scratch, unpaired)


@kernel
def count_response_start(
    table: Table, count_scratch: CountScratch, count: int, earlier_len: int
) -> None:
    """After `count_slice`, for tokens that have only `earlier_len` of their response before."""
    chosen = 0
    for offset in range(
        max(0, 1 - earlier_len), min(count, contexts.START_LEN_MAX + 1 - earlier_len)
    ):
        context = contexts.start_hash(
            count_scratch.window, contexts.LEAD_LEN + offset, earlier_len + offset
        )
        _aim(table, count_scratch, offset, context)
        chosen |= 1 << offset
    _count(table, count_scratch, chosen)


@kernel
def uncount_slice(
    table: Table,
    count_scratch: CountScratch,
    tokens: Int32Array,
    start: int,
    count: int,
    earlier_len: int,
) -> None:
    """Remove every entry that counting this slice can have left pointing at its tokens."""
    _read_slice(count_scratch, tokens, start, count)
    for kind in range(_KINDS):
        chosen = 0
        for offset in range(count):
            has_context, context = _context_of(
                count_scratch.window, kind, offset, earlier_len + offset
            )
            if has_context:
                _aim(table, count_scratch, offset, context)
                chosen |= 1 << offset
        while chosen:
            offset, chosen = _pop(chosen)
            address, key = count_scratch.buckets[offset], count_scratch.keys[offset]
            remove_successor(table, address, key, count_scratch.positions[offset])


@kernel
def _context_of(
    window: contexts.Window, kind: int, offset: int, earlier_len: int
) -> tuple[bool, int]:
    """Return whether the slice's token has a context of this kind, and the context's hash."""
    end = contexts.LEAD_LEN + offset
    if kind < contexts.LEVELS:
        return earlier_len >= contexts.level_len(kind), contexts.level_hash(window, end, kind)
    if kind == _GAPPED_KIND:
        return earlier_len >= contexts.GAPPED_LEN, contexts.gapped_hash(window, end)
    if kind == _START_KIND:
        is_near_start = 0 < earlier_len <= contexts.START_LEN_MAX
        return is_near_start, contexts.start_hash(
            window, end, min(earlier_len, contexts.START_LEN_MAX)
        )
    return True, contexts.AFTER_NEW_TOKEN_HASH


@inlined_kernel
def _read_slice(count_scratch: CountScratch, tokens: Int32Array, start: int, count: int) -> None:
    contexts.open_window(count_scratch.window, tokens, start, contexts.CONTEXT_LEN_MAX)
    for offset in range(count):
        token = tokens[start + offset]
        contexts.push(count_scratch.window, token)
        count_scratch.tags[offset] = token_tag(token)


@kernel
def _aim(table: Table, count_scratch: CountScratch, offset: int, context: int) -> None:
    key = successor_key(table, context, count_scratch.tags[offset])
    address = bucket_address(table, context)
    prefetch(address)
    count_scratch.keys[offset], count_scratch.buckets[offset] = key, address


@inlined_kernel
def _count(table: Table, count_scratch: CountScratch, chosen: int) -> tuple[int, int]:
    """Return those whose context had been seen, and those where it had had another successor."""
    seen, forked, limit, lifetime = 0, 0, table.position_limit, table.lifetime
    increment, is_shared = int(not table.is_recounting), table.is_shared
    while chosen:
        offset, chosen = _pop(chosen)
        address, key, position = (
            count_scratch.buckets[offset],
            count_scratch.keys[offset],
            count_scratch.positions[offset],
        )
        was_seen, is_forked = count_successor(
            address, key, position, limit, lifetime, increment, is_shared
        )
        seen |= int(was_seen) << offset
        forked |= int(is_forked) << offset
    return seen, forked


@kernel
def _pop(mask: int) -> tuple[int, int]:
    return lowest_bit(mask) & (SLICE_LEN - 1), mask & add_multiply(mask, -1, 1)


@kernel
def _from_offset(offset: int) -> int:
    return 0 if offset >= SLICE_LEN else -1 << max(offset, 0)
