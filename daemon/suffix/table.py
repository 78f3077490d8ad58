"""A lossy count of which tokens followed which contexts, and where each last did.

A context's entries share one bucket, which is one cache line. A full bucket gives up the entry
that has gone longest without use for its count. Entries are hints, checked against the tokens
before use, so workers write to the corpus's table at the same time with no lock.
"""

from typing import Annotated, Any, Final

from llvmlite import ir
from numba.core import cgutils, types

from ngramd.daemon.arithmetic import LOW_32_BITS, MULTIPLIER, add_multiply, scale_hash
from ngramd.daemon.corpus.layout import BUCKET_BYTES
from ngramd.daemon.vectors import INT32, as_mask, load_vector, lowest_bit, splat
from ngramd.shm.layout import WORD_BYTES
from ngramd.shm.native.compiler import kernel, primitive
from ngramd.shm.native.memory import struct_at
from ngramd.shm.structs import Int32, Struct, struct

ENTRIES: Final = BUCKET_BYTES // (2 * WORD_BYTES)

# A key is a tag of the context, a tag of the token, and a count. 0 is no entry.
_TOKEN_SHIFT: Final = 6
_CONTEXT_SHIFT: Final = 18
_COUNT_MAX: Final = (1 << _TOKEN_SHIFT) - 1
_TOKEN_TAG_MASK: Final = (1 << (_CONTEXT_SHIFT - _TOKEN_SHIFT)) - 1
_CONTEXT_TAGS: Final = (1 << (31 - _CONTEXT_SHIFT)) - 1

_KEYS: Final = ir.VectorType(INT32, ENTRIES)
_FLOATS: Final = ir.VectorType(ir.FloatType(), ENTRIES)


@struct
class Bucket(Struct):
    keys: Annotated[list[Int32], ENTRIES]
    positions: Annotated[list[Int32], ENTRIES]  # Their low 32 bits.


@struct
class Table(Struct):
    buckets: int  # An address.
    bucket_count: int
    # A namespace's. They only rotate buckets and tags, so its drafts don't depend on its name.
    bucket_salt: int
    tag_salt: int
    end: int  # Every position lies before this one,
    lifetime: int  # and is dead if it lies further back than this.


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
    """A mask of the bucket's entries for this context."""
    return int(_keys_with_prefix(address, _context_tag(table, context), _CONTEXT_SHIFT))


@kernel
def count_successor(table: Table, context: int, token: int, position: int) -> bool:
    """Note that `token`, at `position`, follows the context. Return whether any did before."""
    address = bucket_address(table, context)
    bucket = struct_at(Bucket, address)
    siblings = entries_of(table, address, context)
    key = _context_tag(table, context) << _CONTEXT_SHIFT | token_tag(token) << _TOKEN_SHIFT
    known = _keys_with_prefix(address, key >> _TOKEN_SHIFT, _TOKEN_SHIFT)
    entry = lowest_bit(known or _stalest_entries(address, table.end, table.lifetime)) % ENTRIES
    count = (bucket.keys[entry] & _COUNT_MAX if known else 0) + 1
    if count > _COUNT_MAX:
        _halve_counts(bucket, siblings)
        count //= 2
    bucket.keys[entry] = key | count
    bucket.positions[entry] = position
    return siblings != 0


@kernel
def token_tag(token: int) -> int:
    return add_multiply(token, 1, MULTIPLIER) >> 40 & _TOKEN_TAG_MASK


@kernel
def entry_tag(key: int) -> int:
    return key >> _TOKEN_SHIFT & _TOKEN_TAG_MASK


@kernel
def entry_count(key: int) -> int:
    return key & _COUNT_MAX


@kernel
def entry_position(table: Table, bucket: Bucket, entry: int) -> int:
    """The whole position, or 0 if it is dead."""
    age = (table.end - bucket.positions[entry]) & LOW_32_BITS
    return table.end - age if 0 < age <= table.lifetime else 0


@kernel
def _context_tag(table: Table, context: int) -> int:
    """Never that of an empty entry."""
    return (context >> 19 & _CONTEXT_TAGS ^ table.tag_salt) - _CONTEXT_TAGS - 1


@kernel
def _halve_counts(bucket: Bucket, entries: int) -> None:
    for entry in range(ENTRIES):
        if entries >> entry & 1:
            bucket.keys[entry] -= entry_count(bucket.keys[entry]) // 2


@primitive
def _keys_with_prefix(_typer: Any, _address: Any, _prefix: Any, _shift: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address, prefix, shift = arguments
        keys = builder.ashr(load_vector(builder, address, _KEYS), splat(builder, shift, ENTRIES))
        return as_mask(builder, builder.icmp_signed("==", keys, splat(builder, prefix, ENTRIES)))

    return types.int64(types.int64, types.int32, types.int32), emit


@primitive
def _stalest_entries(_typer: Any, _address: Any, _end: Any, _lifetime: Any) -> Any:
    """A mask of those with the highest age for their count. Empty and dead ones come first."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = arguments[0]
        end, lifetime = (splat(builder, value, ENTRIES) for value in arguments[1:])
        counts = builder.and_(load_vector(builder, address, _KEYS), _KEYS(_COUNT_MAX))
        positions_address = builder.add(address, address.type(ENTRIES * WORD_BYTES))
        ages = builder.sub(end, load_vector(builder, positions_address, _KEYS))
        # The bits of a positive float are nearly its logarithm, so subtracting them divides.
        log_ages, log_counts = (
            builder.bitcast(builder.sitofp(values, _FLOATS), _KEYS) for values in (ages, counts)
        )
        is_free = builder.or_(
            builder.icmp_signed(">", ages, lifetime), builder.icmp_signed("==", counts, _KEYS(0))
        )
        staleness = builder.select(is_free, _KEYS(2**31 - 1), builder.sub(log_ages, log_counts))
        signature = ir.FunctionType(INT32, [_KEYS])
        name = f"llvm.vector.reduce.smax.v{ENTRIES}i32"
        highest = builder.call(
            cgutils.get_or_insert_function(builder.module, signature, name), [staleness]
        )
        return as_mask(
            builder, builder.icmp_signed("==", staleness, splat(builder, highest, ENTRIES))
        )

    return types.int64(types.int64, types.int32, types.int32), emit
