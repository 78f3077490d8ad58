"""Keep a lossy count of which tokens followed which contexts, and where each last did.

A context's entries share one bucket, which is one cache line. A full bucket evicts the entry with
the highest ratio of age to count. Entries are hints, checked against the tokens before use, so
workers write to the corpus's table at the same time with no lock.
"""

from typing import Annotated, Final, TypeVar

from ngramd.daemon.corpus.store.layout import BUCKET_BYTES
from ngramd.shm.native.arithmetic import (
    LOW_32_BITS,
    MULTIPLIER,
    add_multiply,
    lowest_bit,
    scale_hash,
)
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import address_of, struct_at
from ngramd.shm.native.structs import WORD_BYTES, Int32, Struct, struct
from ngramd.shm.native.vectors import (
    Vector,
    as_bits,
    count_up,
    float_bits,
    highest_of,
    is_within,
    load_vector,
    lowest_of,
    ranks_of,
    select,
    splat,
    store_vector,
    sum_of,
)

ENTRIES: Final = BUCKET_BYTES // (2 * WORD_BYTES)

# A key packs a context's tag, a token's tag, the kept flag and a count. A key of 0 is no entry.
_TOKEN_SHIFT: Final = 7
_CONTEXT_SHIFT: Final = 19
_KEPT: Final = 1 << _TOKEN_SHIFT - 1
_COUNT_MAX: Final = _KEPT - 1
_TOKEN_TAG_MASK: Final = (1 << (_CONTEXT_SHIFT - _TOKEN_SHIFT)) - 1
_CONTEXT_TAGS: Final = (1 << (32 - _CONTEXT_SHIFT)) - 1
_KEPT_DOUBLINGS: Final = 2 << 23  # In a float's bits: a kept entry counts as a quarter of its age.
_HALF_DOUBLING_SHIFT: Final = 22  # In a float's bits, 1 << 22 is half of a doubling.

_ALL_ENTRIES: Final = (1 << ENTRIES) - 1
_INT32_MAX: Final = (1 << 31) - 1
_POSITIONS_OFFSET: Final = ENTRIES * WORD_BYTES

_Keys = TypeVar("_Keys", int, Vector)


@struct
class Bucket(Struct):
    keys: Annotated[list[Int32], ENTRIES]
    positions: Annotated[list[Int32], ENTRIES]  # Only the low 32 bits are stored.


@struct
class Table(Struct):
    buckets: int  # An address.
    bucket_count: int
    # A namespace's salts only permute buckets and tags, so its drafts don't depend on its name.
    bucket_salt: int
    tag_salt: int
    position_limit: int  # Every position lies before this one.
    lifetime: int  # An entry is dead if its position is further than this behind the limit.
    is_shared: bool  # True for the corpus, where namespaces' tokens are interleaved.
    # These describe the text that is being counted.
    is_kept: bool  # Its namespace is within its share, so others' entries are evicted first.
    is_recounting: bool  # It has only moved, so its counts stay as they are.


@kernel
def salt_table(table: Table, salt: int) -> None:
    table.bucket_salt = scale_hash(salt, table.bucket_count)
    table.tag_salt = salt & _CONTEXT_TAGS


@kernel
def bucket_address(table: Table, context: int) -> int:
    bucket = scale_hash(context, table.bucket_count) + table.bucket_salt
    if bucket >= table.bucket_count:
        bucket -= table.bucket_count
    return table.buckets + bucket * BUCKET_BYTES


@kernel
def entries_of(table: Table, address: int, context: int) -> int:
    """Return a mask of the bucket's entries for this context."""
    keys = load_vector(address, ENTRIES)
    return int(as_bits(keys >> _CONTEXT_SHIFT == _context_tag(table, context)))


@kernel
def entries_at(address: int, position: int) -> int:
    """Return a mask of the bucket's entries that point at this position."""
    return int(as_bits(_ages(address, position) == 0))


@kernel
def may_have_lost(table: Table, context: int) -> bool:
    """Return whether the context has no entry and its bucket is full, so may have evicted one."""
    address = bucket_address(table, context)
    has_room = as_bits(load_vector(address, ENTRIES) == 0)
    return not (has_room or entries_of(table, address, context))


@kernel
def summarize(table: Table, address: int, context: int) -> tuple[int, int, int, int]:
    """Return the mask, total count, top count and last position of a context's live entries."""
    keys, ages = load_vector(address, ENTRIES), _ages(address, table.position_limit)
    is_ours = keys >> _CONTEXT_SHIFT == _context_tag(table, context)
    is_chosen = is_ours & is_within(ages - 1, table.lifetime)
    counts = select(is_chosen, keys & _COUNT_MAX, 0)
    latest = table.position_limit - lowest_of(select(is_chosen, ages, table.lifetime))
    return as_bits(is_chosen), sum_of(counts), highest_of(counts), latest


@inlined_kernel
def count_successor(
    address: int,
    key: int,
    position: int,
    limit: int,
    lifetime: int,
    increment: int,
    is_shared: bool,
) -> tuple[bool, bool]:
    """Count a token after a context. Return whether the context had any successor, and another one.

    It rewrites the whole bucket, so that the next count need not wait to learn which entry changed.
    """
    keys, ages = load_vector(address, ENTRIES), _ages(address, limit)
    counts, differences = keys & _COUNT_MAX, (keys ^ key) & ~_KEPT
    same_context = is_within(differences, 1 << _CONTEXT_SHIFT)
    is_known = is_within(differences, 1 << _TOKEN_SHIFT)
    age_bits = float_bits(ages)
    if is_shared and as_bits(same_context ^ is_known) == _ALL_ENTRIES:
        # Only their order counts, so that what other tenants store changes no draft.
        age_bits = ranks_of(ages) << _HALF_DOUBLING_SHIFT
    ranks = select(is_known, _INT32_MAX, _staleness(keys, ages > lifetime, age_bits))
    ranks = ranks & -ENTRIES | count_up(ENTRIES)  # Breaks ties, so that one entry is chosen.
    is_chosen = ranks == highest_of(ranks)
    if as_bits(differences == _COUNT_MAX) and increment:
        # The entry's count is at its maximum, so halve all of the context's counts.
        keys = keys - select(same_context, counts >> 1, 0)
    counted = select(is_known, (keys & _COUNT_MAX) + increment, 1)
    store_vector(address, select(is_chosen, counted | key, keys))
    positions = splat(limit, ENTRIES) - ages
    store_vector(address + _POSITIONS_OFFSET, select(is_chosen, position, positions))
    return bool(as_bits(same_context)), bool(as_bits(same_context ^ is_known))


@kernel
def remove_successor(table: Table, address: int, key: int, position: int) -> None:
    """Remove the key's entry if it points at this position, or at one that has left the ring."""
    keys, ages = load_vector(address, ENTRIES), _ages(address, table.position_limit)
    is_known = as_bits(is_within((keys ^ key) & ~_KEPT, 1 << _TOKEN_SHIFT))
    entries = is_known & (entries_at(address, position) | as_bits(ages > table.lifetime))
    bucket = struct_at(Bucket, address)
    while entries:
        entry, entries = lowest_bit(entries) & (ENTRIES - 1), entries & (entries - 1)
        bucket.keys[entry] = bucket.positions[entry] = 0


@kernel
def successor_key(table: Table, context: int, tag: int) -> int:
    """Return the key, with a count of 0, for a token's tag after a context."""
    kept = _KEPT * table.is_kept
    return _context_tag(table, context) << _CONTEXT_SHIFT | tag << _TOKEN_SHIFT | kept


@kernel
def merge_entries(table: Table, context: int, merged: Bucket, into: Table) -> None:
    """Add the context's live entries to a bucket that is read as one of `into`'s.

    A successor that is there already keeps its position. A full bucket loses its rarest entry.
    """
    address = bucket_address(table, context)
    bucket, entries = struct_at(Bucket, address), summarize(table, address, context)[0]
    while entries:
        entry, entries = lowest_bit(entries) & (ENTRIES - 1), entries & (entries - 1)
        key = bucket.keys[entry]
        own_key, count = successor_key(into, context, entry_tag(key)), entry_count(key)
        keys = load_vector(address_of(merged), ENTRIES)
        same = as_bits(is_within(keys ^ own_key, 1 << _TOKEN_SHIFT))
        ranks = (keys & _COUNT_MAX) ^ _COUNT_MAX
        target = lowest_bit(same or as_bits(ranks == highest_of(ranks))) & (ENTRIES - 1)
        if same:
            merged.keys[target] = own_key | min(
                count + entry_count(merged.keys[target]), _COUNT_MAX
            )
        elif count > entry_count(merged.keys[target]):
            merged.keys[target], merged.positions[target] = own_key | count, bucket.positions[entry]


@kernel
def token_tag(token: int) -> int:
    return add_multiply(token, 1, MULTIPLIER) >> 40 & _TOKEN_TAG_MASK


@kernel
def entry_tag(key: _Keys) -> _Keys:
    return key >> _TOKEN_SHIFT & _TOKEN_TAG_MASK


@kernel
def entry_count(key: _Keys) -> _Keys:
    return key & _COUNT_MAX


@kernel
def entry_position(table: Table, bucket: Bucket, entry: int) -> int:
    """Return the entry's full position, or 0 if the entry is dead."""
    age = (table.position_limit - bucket.positions[entry]) & LOW_32_BITS
    return table.position_limit - age if 0 < age <= table.lifetime else 0


@kernel
def _context_tag(table: Table, context: int) -> int:
    """Return the context's tag, which is never 0, the tag of an empty entry."""
    tag = (context >> 19 & _CONTEXT_TAGS ^ table.tag_salt) - _CONTEXT_TAGS // 2 - 1
    return tag + (tag == 0)


@kernel
def _ages(address: int, limit: int) -> Vector:
    return splat(limit, ENTRIES) - load_vector(address + _POSITIONS_OFFSET, ENTRIES)


@kernel
def _staleness(keys: Vector, is_dead: Vector, age_bits: Vector) -> Vector:
    """Rank entries by their age over their count, with empty and dead ones above the rest."""
    counts = keys & _COUNT_MAX
    is_free = is_dead | (counts == 0)
    worth = float_bits(counts) + select(keys & _KEPT == 0, 0, _KEPT_DOUBLINGS)
    # The bits of a positive float are nearly its logarithm, so subtracting them divides.
    return select(is_free, _INT32_MAX - ENTRIES, age_bits - worth)
