"""A lossy count of which tokens followed which contexts, and where each last did.

A context's entries share one bucket, which is one cache line. A full bucket gives up the entry
that has gone longest without use for its count. Entries are hints, checked against the tokens
before use, so workers write to the corpus's table at the same time with no lock.
"""

from typing import Annotated, Any, Final

from llvmlite import ir
from numba.core import types

from ngramd.daemon.corpus.layout import BUCKET_BYTES
from ngramd.shm.native.arithmetic import LOW_32_BITS, MULTIPLIER, add_multiply, scale_hash
from ngramd.shm.native.compiler import kernel, primitive
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.native.vectors import INT32, as_mask, call_llvm, load_vector, splat
from ngramd.shm.wire.layout import WORD_BYTES

ENTRIES: Final = BUCKET_BYTES // (2 * WORD_BYTES)

# A key is a tag of the context, a tag of the token, and a count. 0 is no entry.
_TOKEN_SHIFT: Final = 6
_CONTEXT_SHIFT: Final = 18
_COUNT_MAX: Final = (1 << _TOKEN_SHIFT) - 1
_TOKEN_TAG_MASK: Final = (1 << (_CONTEXT_SHIFT - _TOKEN_SHIFT)) - 1
_CONTEXT_TAGS: Final = (1 << (31 - _CONTEXT_SHIFT)) - 1

_INT32_MAX: Final = (1 << 31) - 1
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
def summarize(table: Table, address: int, context: int) -> tuple[int, int, int, int]:
    """The context's live entries: their mask, total and highest count, and latest position."""
    tag = _context_tag(table, context)
    entries, total, highest, least_age = _summary(address, tag, table.end, table.lifetime)
    return entries, total, highest, table.end - least_age


@kernel
def successor_key(table: Table, context: int, tag: int) -> int:
    """For `count_successor`."""
    return _context_tag(table, context) << _CONTEXT_SHIFT | tag << _TOKEN_SHIFT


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


@primitive
def _keys_with_prefix(_typer: Any, _address: Any, _prefix: Any, _shift: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address, prefix, shift = arguments
        keys = builder.ashr(load_vector(builder, address, _KEYS), splat(builder, shift, ENTRIES))
        return as_mask(builder, builder.icmp_signed("==", keys, splat(builder, prefix, ENTRIES)))

    return types.int64(types.int64, types.int32, types.int32), emit


@primitive
def _summary(_typer: Any, _address: Any, _tag: Any, _end: Any, _lifetime: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        tag, end, lifetime = (splat(builder, value, ENTRIES) for value in arguments[1:])
        keys, counts, ages = _load_entries(builder, arguments[0], end)
        is_alive = builder.icmp_unsigned("<", builder.sub(ages, _KEYS(1)), lifetime)
        is_ours = builder.icmp_signed("==", builder.ashr(keys, _KEYS(_CONTEXT_SHIFT)), tag)
        is_chosen = builder.and_(is_alive, is_ours)
        counts = builder.select(is_chosen, counts, _KEYS(0))
        ages = builder.select(is_chosen, ages, lifetime)
        reductions = (("add", counts), ("smax", counts), ("smin", ages))
        figures = [builder.sext(_reduce(builder, *pair), ir.IntType(64)) for pair in reductions]
        results = [as_mask(builder, is_chosen), *figures]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(types.int64, 4)(types.int64, *[types.int32] * 3), emit


@primitive
def count_successor(
    _typer: Any, _address: Any, _key: Any, _position: Any, _end: Any, _lifetime: Any
) -> Any:
    """Count a token after a context, in their bucket. Return whether the context was there.

    It rewrites the whole bucket, so that the next count need not wait to learn which entry.
    """

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = arguments[0]
        key, position, end, lifetime = (splat(builder, value, ENTRIES) for value in arguments[1:])
        keys, counts, ages = _load_entries(builder, address, end)
        differences = builder.xor(keys, key)
        is_sibling = builder.icmp_unsigned("<", differences, _KEYS(1 << _CONTEXT_SHIFT))
        is_known = builder.icmp_unsigned("<", differences, _KEYS(1 << _TOKEN_SHIFT))
        rank = builder.select(
            is_known, _KEYS(_INT32_MAX), _staleness(builder, counts, ages, lifetime)
        )
        # The lowest bits break ties, so that one entry is chosen.
        rank = builder.or_(builder.and_(rank, _KEYS(-ENTRIES)), _KEYS(list(range(ENTRIES))))
        is_chosen = builder.icmp_signed(
            "==", rank, splat(builder, _reduce(builder, "smax", rank), ENTRIES)
        )
        is_full = builder.icmp_signed("==", differences, _KEYS(_COUNT_MAX))
        with builder.if_then(_any(builder, is_full), likely=False):
            halves = builder.select(is_sibling, builder.lshr(counts, _KEYS(1)), _KEYS(0))
            _store_vector(builder, address, builder.sub(keys, halves))
        keys = load_vector(builder, address, _KEYS)
        counted = builder.add(builder.select(is_known, keys, key), _KEYS(1))
        _store_vector(builder, address, builder.select(is_chosen, counted, keys))
        positions = builder.select(is_chosen, position, builder.sub(end, ages))
        _store_vector(builder, _positions_address(builder, address), positions)
        return _any(builder, is_sibling)

    return types.boolean(types.int64, *[types.int32] * 4), emit


def _staleness(builder: Any, counts: Any, ages: Any, lifetime: Any) -> Any:
    """Ranks entries by their age over their count, with empty and dead ones above the rest."""
    # The bits of a positive float are nearly its logarithm, so subtracting them divides.
    log_ages, log_counts = (
        builder.bitcast(builder.sitofp(values, _FLOATS), _KEYS) for values in (ages, counts)
    )
    is_free = builder.or_(
        builder.icmp_signed(">", ages, lifetime), builder.icmp_signed("==", counts, _KEYS(0))
    )
    return builder.select(is_free, _KEYS(_INT32_MAX - ENTRIES), builder.sub(log_ages, log_counts))


def _any(builder: Any, truths: Any) -> Any:
    return builder.icmp_unsigned("!=", as_mask(builder, truths), ir.IntType(64)(0))


def _positions_address(builder: Any, address: Any) -> Any:
    return builder.add(address, address.type(ENTRIES * WORD_BYTES))


def _store_vector(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=WORD_BYTES)


def _load_entries(builder: Any, address: Any, end: Any) -> tuple[Any, Any, Any]:
    """A bucket's keys, counts and ages."""
    keys = load_vector(builder, address, _KEYS)
    ages = builder.sub(end, load_vector(builder, _positions_address(builder, address), _KEYS))
    return keys, builder.and_(keys, _KEYS(_COUNT_MAX)), ages


def _reduce(builder: Any, operation: str, vector: Any) -> Any:
    return call_llvm(builder, f"llvm.vector.reduce.{operation}.v{ENTRIES}i32", INT32, [vector])
