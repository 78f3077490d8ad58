"""Index a history's n-grams exactly, in a path-compressed trie that is kept in one hash table.

A look-up starts with the last `len_min` tokens, whose entry is their earliest occurrence. If that
agrees with the history for m tokens, then no longer match lies before it, and the look-up goes on
with the last m + 1. So a longer n-gram needs an entry only where it first branches off from the
earliest occurrence of its last tokens. That is at most one entry for each token, and none inside a
repeat. A look-up takes at most `len_max - len_min + 1` hops, whatever the text.

An occurrence is identified by its end: the position just past its last token. An n-gram's last
`len_min` tokens, its root, have a rolling hash, and the rest are hashed backwards.

When the latest occurrence is wanted, each new end takes over the entries on its path, and the ends
that it displaces are stored under the n-grams at which they branch off.
"""

from typing import Final

import numpy as np

from ngramd.daemon.drafters.matching import VECTOR_LEN, match_len
from ngramd.shm.limits import HISTORY_LEN_MAX, LOOKUP_LEN_MAX
from ngramd.shm.native.arithmetic import MULTIPLIER, add_multiply, scale_hash
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import free, malloc
from ngramd.shm.native.memory import Int32Array, Span, prefetch, word_address, words
from ngramd.shm.native.structs import WORD_BYTES, Struct, struct

# An entry is an end and a tag; 0 is no entry. The tag is a hash of the n-gram's last `len_min`
# tokens, plus its length. So where the tokens match, the tag proves that the length does too.
_END_MASK: Final = HISTORY_LEN_MAX
_TAG_SHIFT: Final = HISTORY_LEN_MAX.bit_length()
_TAG_MASK: Final = LOOKUP_LEN_MAX - 1

_CELLS_PER_TOKEN: Final = 2.5
_LOAD_MAX: Final = 0.6
_CELLS_CLEARED_AT_ONCE: Final = 4096  # Touching a large table's every page would hold up a step.


@struct
class Index(Struct):
    len_min: int
    len_max: int
    latest: bool
    ends_indexed: int  # Every end below this is in the table.
    table: Span
    cells_cleared: int
    entries_left: int


@kernel
def look_up(index: Index, tokens: Int32Array, length: int) -> tuple[int, int]:
    """Return the end and the length of the best indexed match, or two zeros."""
    best_end = best_len = 0
    if index.ends_indexed <= index.len_min:
        return best_end, best_len
    gram_len = index.len_min
    gram_hash = _hash_root(tokens, length, index.len_min)
    tag_base = _tag_base(gram_hash)
    while True:
        _, end, matched = _probe(index, tokens, length, gram_len, gram_hash, tag_base)
        if end == 0:
            break
        best_end, best_len = end, matched
        if matched == index.len_max:
            break
        gram_hash = _extend_hash(gram_hash, tokens, length, gram_len, matched + 1)
        gram_len = matched + 1
    return best_end, best_len


@kernel
def prefetch_look_up(index: Index, tokens: Int32Array, end: int, is_first: bool) -> None:
    """Prefetch a look-up's first cell, or on the second call the tokens that the cell points to."""
    if index.ends_indexed <= index.len_min:
        return
    table, cell = words(index.table), _home_cell(index, _hash_root(tokens, end, index.len_min))
    if is_first:
        prefetch(word_address(table, cell))
    elif table[cell] & _END_MASK:
        found = table[cell] & _END_MASK
        for position in (found - VECTOR_LEN, found, found + VECTOR_LEN - 1):
            prefetch(word_address(tokens, position))


@kernel
def extend_index(
    index: Index, tokens: Int32Array, stop_end: int, planned_len: int, granted_bytes: int
) -> int:
    """Work towards having every end below `stop_end` indexed. Return 0, or the bytes it needs.

    A full table is replaced by an empty, larger one, and scanning covers the gap until it is
    filled again. That needs no second table, and no pause for rehashing.
    """
    if index.cells_cleared < index.table.size:
        stop = min(index.table.size, index.cells_cleared + _CELLS_CLEARED_AT_ONCE)
        words(index.table)[index.cells_cleared : stop] = 0
        index.cells_cleared = stop
        return 0
    first_end = max(index.ends_indexed, index.len_min)
    if first_end < stop_end and not _insert_ends(index, tokens, first_end, stop_end):
        return _replace_table(index, planned_len, granted_bytes)
    index.ends_indexed = stop_end
    return 0


@kernel
def drop_index(index: Index) -> None:
    free(index.table.address)
    index.table.address = index.table.size = 0
    index.cells_cleared = index.entries_left = index.ends_indexed = 0


@kernel
def _replace_table(index: Index, planned_len: int, granted_bytes: int) -> int:
    cells = int(_CELLS_PER_TOKEN * (planned_len + _hops_max(index)))
    cells = max(cells, index.table.size + index.table.size // 4)
    growth_bytes = (cells - index.table.size) * WORD_BYTES
    if growth_bytes > granted_bytes:
        return growth_bytes
    drop_index(index)
    index.table.address = malloc(cells * WORD_BYTES)
    if index.table.address == 0:
        return cells * WORD_BYTES
    index.table.size = cells
    index.entries_left = int(cells * _LOAD_MAX)
    return 0


@kernel
def _insert_ends(index: Index, tokens: Int32Array, first_end: int, stop_end: int) -> bool:
    """Index a range of ends, and return False if the table filled up."""
    weight = 1  # The factor of a root's first token in its hash.
    for _ in range(index.len_min):
        weight = add_multiply(weight, 0, MULTIPLIER)
    root_hash = ahead_hash = _hash_root(tokens, first_end, index.len_min)
    for end in range(first_end, stop_end):
        prefetch(word_address(words(index.table), _home_cell(index, ahead_hash)))
        ahead_hash = _roll_root(ahead_hash, tokens, end, index.len_min, weight)
    repeated_end = 0  # Where the n-gram before this one had occurred in full, or 0.
    for end in range(first_end, stop_end):
        if repeated_end and tokens[repeated_end] == tokens[end - 1]:
            repeated_end += 1  # The repeat goes on, so this is not the earliest of anything.
        elif index.entries_left < _hops_max(index):
            return False
        elif index.latest:
            _insert_as_latest(index, tokens, end, root_hash)
        else:
            repeated_end = _insert_as_earliest(index, tokens, end, root_hash)
        root_hash = _roll_root(root_hash, tokens, end, index.len_min, weight)
    return True


@kernel
def _hops_max(index: Index) -> int:
    return index.len_max - index.len_min + 1


@kernel
def _insert_as_earliest(index: Index, tokens: Int32Array, end: int, gram_hash: int) -> int:
    """Index one end. Return an earlier end that matches it for all of `len_max`, or 0."""
    gram_len = index.len_min
    tag_base = _tag_base(gram_hash)
    while True:
        cell, earlier_end, matched = _probe(index, tokens, end, gram_len, gram_hash, tag_base)
        if earlier_end == 0:
            _store(index, cell, end, gram_len, tag_base)
            return 0
        if matched == index.len_max:
            return earlier_end
        gram_hash = _extend_hash(gram_hash, tokens, end, gram_len, matched + 1)
        gram_len = matched + 1


@kernel
def _insert_as_latest(index: Index, tokens: Int32Array, end: int, gram_hash: int) -> None:
    gram_len = index.len_min
    tag_base = _tag_base(gram_hash)
    cell, displaced, matched = _probe(index, tokens, end, gram_len, gram_hash, tag_base)
    _store(index, cell, end, gram_len, tag_base)
    # Longer n-grams of `end` keep their stale entries. None is read before `end` is itself
    # displaced, which overwrites the entry.
    while displaced and matched < index.len_max:
        shared_hash = _extend_hash(gram_hash, tokens, end, gram_len, matched)
        gram_len = matched + 1
        if displaced >= gram_len:
            branch_hash = _extend_hash(shared_hash, tokens, displaced, matched, gram_len)
            cell, _, _ = _probe(index, tokens, displaced, gram_len, branch_hash, tag_base)
            _store(index, cell, displaced, gram_len, tag_base)
        gram_hash = _extend_hash(shared_hash, tokens, end, matched, gram_len)
        _, displaced, matched = _probe(index, tokens, end, gram_len, gram_hash, tag_base)


@kernel
def _probe(
    index: Index, tokens: Int32Array, end: int, gram_len: int, gram_hash: int, tag_base: int
) -> tuple[int, int, int]:
    """Return the n-gram's cell, the end stored there and its match length (zeros if empty)."""
    table = words(index.table)
    tag = (tag_base + gram_len) & _TAG_MASK
    cell = _home_cell(index, gram_hash)
    while True:
        entry = table[np.uint64(cell)]
        if entry == 0:
            return cell, 0, 0
        if entry >> _TAG_SHIFT & _TAG_MASK == tag:
            found = int(entry & _END_MASK)
            # A stale entry may lie after `end`, but `match_len` wants the earlier end first.
            matched = match_len(tokens, min(found, end), max(found, end), index.len_max)
            if matched >= gram_len:
                return cell, found, matched
        cell = cell + 1 if cell + 1 < len(table) else 0


@kernel
def _store(index: Index, cell: int, end: int, gram_len: int, tag_base: int) -> None:
    table = words(index.table)
    index.entries_left -= table[cell] == 0
    table[cell] = ((tag_base + gram_len) & _TAG_MASK) << _TAG_SHIFT | end


@kernel
def _home_cell(index: Index, gram_hash: int) -> int:
    return scale_hash(gram_hash, index.table.size)


@kernel
def _tag_base(gram_hash: int) -> int:
    return gram_hash >> 22  # Just below the bits that choose the cell.


@kernel
def _hash_root(tokens: Int32Array, end: int, root_len: int) -> int:
    root_hash = 0
    for position in range(end - root_len, end):
        root_hash = _mix(root_hash, tokens, position)
    return root_hash


@kernel
def _roll_root(root_hash: int, tokens: Int32Array, end: int, root_len: int, weight: int) -> int:
    """Turn the hash of the root at `end` into the hash of the root at `end + 1`."""
    minus_oldest = add_multiply(-_token_at(tokens, end - root_len), -1, weight)
    return _mix(add_multiply(root_hash, minus_oldest, 1), tokens, end)


@kernel
def _extend_hash(gram_hash: int, tokens: Int32Array, end: int, old_len: int, new_len: int) -> int:
    for distance in range(old_len, new_len):
        gram_hash = _mix(gram_hash, tokens, end - 1 - distance)
    return gram_hash


@kernel
def _mix(gram_hash: int, tokens: Int32Array, position: int) -> int:
    return add_multiply(gram_hash, _token_at(tokens, position) + 1, MULTIPLIER)


@kernel
def _token_at(tokens: Int32Array, position: int) -> int:
    return int(np.int64(tokens[np.uint64(position)]))  # Unsigned: no test for a negative index.
