"""Count a slice of new tokens into an n-gram table, or take a slice out again.

A token is counted after the last token, and after the last two if that one had been seen before.
Each longer context is counted only if the shorter has had another successor: until then the shorter
says it all. If even the last two tokens are new, the looser kinds of context are counted instead.

The slice goes through one kind of context at a time, so that its cache misses overlap. In every
function here, `earlier` is how many tokens before the slice may serve as its context.
"""

from typing import Annotated, Final

from ngramd.daemon.corpus.index import contexts
from ngramd.daemon.corpus.index.contexts import LEAD_LEN, START_LEN_MAX, Window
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

# A worker polls its lanes between slices. A set of a slice's tokens is a mask in one 64-bit word.
SLICE_LEN: Final = 64
# For uncounting, the levels are followed by these kinds of context, and by any new token.
_GAPPED_KIND, _START_KIND = contexts.LEVELS, contexts.LEVELS + 1
_KINDS: Final = contexts.LEVELS + 3


@struct
class CountScratch(Struct):
    window: Window
    positions: Annotated[list[int], SLICE_LEN]  # The caller fills in each token's position.
    tags: Annotated[list[int], SLICE_LEN]
    # Each token's bucket and key, for the kind of context that is being counted.
    buckets: Annotated[list[int], SLICE_LEN]
    keys: Annotated[list[int], SLICE_LEN]


@kernel
def count_slice(
    table: Table, scratch: CountScratch, tokens: Int32Array, start: int, count: int, earlier: int
) -> None:
    """Count each of `tokens[start : start + count]` after its contexts."""
    window = scratch.window
    _read_slice(scratch, tokens, start, count)
    chosen = ~_from_offset(count)
    new = unpaired = 0
    for level in range(contexts.LEVELS):
        chosen &= _from_offset(contexts.level_len(level) - earlier)
        rest = chosen
        while rest:
            offset, rest = _pop(rest)
            _prefetch(table, scratch, offset, contexts.level_hash(window, LEAD_LEN + offset, level))
        seen, forked = _count(table, scratch, chosen)
        unpaired |= chosen ^ seen if level < contexts.SHORT_LEVELS else 0
        new = chosen ^ seen if level == 0 else new
        chosen = seen if level + 1 < contexts.SHORT_LEVELS else forked
        if chosen == 0:
            break
    rest = new
    while rest:
        offset, rest = _pop(rest)
        _prefetch(table, scratch, offset, contexts.AFTER_NEW_TOKEN_HASH)
    _count(table, scratch, new)
    rest = unpaired = unpaired & _from_offset(contexts.GAPPED_LEN - earlier)
    while rest:
        offset, rest = _pop(rest)
        _prefetch(table, scratch, offset, contexts.gapped_hash(window, LEAD_LEN + offset))
    _count(table, scratch, unpaired)


@kernel
def count_response_start(table: Table, scratch: CountScratch, count: int, earlier: int) -> None:
    """Count a response's first tokens after all that precedes them. Call `count_slice` first."""
    chosen = 0
    for offset in range(max(0, 1 - earlier), min(count, START_LEN_MAX + 1 - earlier)):
        context = contexts.start_hash(scratch.window, LEAD_LEN + offset, earlier + offset)
        _prefetch(table, scratch, offset, context)
        chosen |= 1 << offset
    _count(table, scratch, chosen)


@kernel
def uncount_slice(
    table: Table, scratch: CountScratch, tokens: Int32Array, start: int, count: int, earlier: int
) -> None:
    """Remove every entry that counting this slice can have left pointing at its tokens."""
    _read_slice(scratch, tokens, start, count)
    for kind in range(_KINDS):
        chosen = 0
        for offset in range(count):
            has_context, context = _context_of(scratch.window, kind, offset, earlier + offset)
            if has_context:
                _prefetch(table, scratch, offset, context)
                chosen |= 1 << offset
        while chosen:
            offset, chosen = _pop(chosen)
            address, key = scratch.buckets[offset], scratch.keys[offset]
            remove_successor(table, address, key, scratch.positions[offset])


@kernel
def _context_of(window: Window, kind: int, offset: int, earlier: int) -> tuple[bool, int]:
    """Return whether the slice's token has a context of this kind, and the context's hash."""
    end = LEAD_LEN + offset
    if kind < contexts.LEVELS:
        return earlier >= contexts.level_len(kind), contexts.level_hash(window, end, kind)
    if kind == _GAPPED_KIND:
        return earlier >= contexts.GAPPED_LEN, contexts.gapped_hash(window, end)
    if kind == _START_KIND:
        is_near_start = 0 < earlier <= START_LEN_MAX
        return is_near_start, contexts.start_hash(window, end, min(earlier, START_LEN_MAX))
    return True, contexts.AFTER_NEW_TOKEN_HASH


@inlined_kernel
def _read_slice(scratch: CountScratch, tokens: Int32Array, start: int, count: int) -> None:
    contexts.open_window(scratch.window, tokens, start, contexts.CONTEXT_LEN_MAX)
    for offset in range(count):
        token = tokens[start + offset]
        contexts.push(scratch.window, token)
        scratch.tags[offset] = token_tag(token)


@kernel
def _prefetch(table: Table, scratch: CountScratch, offset: int, context: int) -> None:
    key = successor_key(table, context, scratch.tags[offset])
    address = bucket_address(table, context)
    prefetch(address)
    scratch.keys[offset], scratch.buckets[offset] = key, address


@inlined_kernel
def _count(table: Table, scratch: CountScratch, chosen: int) -> tuple[int, int]:
    """Count the chosen tokens. Return the two results of `count_successor`, each as a mask."""
    seen, forked, limit, lifetime = 0, 0, table.position_limit, table.lifetime
    increment, is_shared = int(not table.is_recounting), table.is_shared
    while chosen:
        offset, chosen = _pop(chosen)
        address, key = scratch.buckets[offset], scratch.keys[offset]
        position = scratch.positions[offset]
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
