"""Compare 16 tokens at a time. Bit i of a mask is for the i-th token of a vector.

A vector may overhang its history by up to the guard words of a `TokenBuffer`. Callers discard the
bits of what lies outside.
"""

from typing import Any, Final

from llvmlite import ir
from numba.core import cgutils, types
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from ngramd.shm.native.compiler import kernel, primitive
from ngramd.shm.native.memory import Int32Array, word_address
from ngramd.shm.native.token_buffer import GUARD_WORDS
from ngramd.shm.wire.layout import WORD_BYTES

VECTOR_LEN: Final = GUARD_WORDS
_FULL_MASK: Final = (1 << VECTOR_LEN) - 1
INT32: Final = ir.IntType(32)
_VECTOR: Final = ir.VectorType(INT32, VECTOR_LEN)


def load_vector(builder: Any, address: Any, vector_type: Any) -> Any:
    """For primitives."""
    return builder.load(builder.inttoptr(address, vector_type.as_pointer()), align=WORD_BYTES)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """For primitives: a vector with `value` in every lane."""
    zeros = ir.VectorType(value.type, lanes)(None)
    first_lane = builder.insert_element(zeros, value, INT32(0))
    return builder.shuffle_vector(first_lane, zeros, ir.VectorType(INT32, lanes)(None))


def as_mask(builder: Any, truths: Any) -> Any:
    """For primitives: a vector of truth values as the bits of an int64."""
    return builder.zext(builder.bitcast(truths, ir.IntType(truths.type.count)), ir.IntType(64))


def call_llvm(
    builder: Any, name: str, result: Any, operands: list[Any], fastmath: tuple[str, ...] = ()
) -> Any:
    """For primitives: call one of LLVM's own functions."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, operands, fastmath=fastmath)


def _load_tokens(builder: Any, address: Any, stride_bytes: Any) -> Any:
    wide_type = ir.VectorType(ir.IntType(8 * stride_bytes.literal_value), VECTOR_LEN)
    vector = load_vector(builder, address, wide_type)
    return vector if wide_type == _VECTOR else builder.trunc(vector, _VECTOR)


@primitive
def mask_of_token(_typer: Any, _address: Any, stride_bytes: Any, _token: Any) -> Any:
    """Where a vector holds `token`. With a stride of 8, tokens are the low halves of int64s."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address, _, token = arguments
        vector = _load_tokens(builder, address, stride_bytes)
        return as_mask(
            builder, builder.icmp_signed("==", vector, splat(builder, token, VECTOR_LEN))
        )

    return types.int64(types.int64, stride_bytes, types.int32), emit


@primitive
def mask_of_agreement(_typer: Any, _address: Any, stride_bytes: Any, _other_address: Any) -> Any:
    """Where a vector equals another, which is of plain int32s."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address, _, other_address = arguments
        vector = _load_tokens(builder, address, stride_bytes)
        other = load_vector(builder, other_address, _VECTOR)
        return as_mask(builder, builder.icmp_signed("==", vector, other))

    return types.int64(types.int64, stride_bytes, types.int64), emit


@primitive
def count_bits(_typer: Any, _mask: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), emit


@kernel
def token_mask(tokens: Int32Array, start: int, token: int) -> int:
    return int(mask_of_token(word_address(tokens, start), WORD_BYTES, token))


@kernel
def lowest_bit(mask: int) -> int:
    return int(trailing_zeros(mask))


@kernel
def highest_bit(mask: int) -> int:
    """Or -1."""
    return int(63 - leading_zeros(mask))


@kernel
def agreeing_tail(agreement: int) -> int:
    """How many tokens at a vector's end all agree."""
    return VECTOR_LEN - 1 - highest_bit(agreement ^ _FULL_MASK)


@kernel
def match_len(tokens: Int32Array, earlier_end: int, end: int, len_max: int) -> int:
    """How many tokens before `earlier_end` equal those before `end`, up to `len_max`."""
    limit = min(len_max, earlier_end)
    matched = 0
    while matched < limit:
        earlier = word_address(tokens, earlier_end - matched - VECTOR_LEN)
        later = word_address(tokens, end - matched - VECTOR_LEN)
        agreement = mask_of_agreement(earlier, WORD_BYTES, later)
        if agreement != _FULL_MASK:
            return min(limit, matched + agreeing_tail(agreement))
        matched += VECTOR_LEN
    return limit
