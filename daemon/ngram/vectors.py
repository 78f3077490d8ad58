"""Compare 16 tokens at a time. Bit i of a mask is for the token at `start + i`.

A block may overhang its history by up to the guard words of a `TokenBuffer`. Callers discard the
bits of what lies outside.
"""

from typing import Any, Final

from llvmlite import ir
from numba.core import types
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from ngramd.shm.native.compiler import kernel, primitive
from ngramd.shm.native.memory import Int32Array
from ngramd.shm.token_buffer import GUARD_WORDS

BLOCK_LEN: Final = GUARD_WORDS
_FULL_MASK: Final = (1 << BLOCK_LEN) - 1
_BLOCK: Final = ir.VectorType(ir.IntType(32), BLOCK_LEN)


def _load_block(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> Any:
    first = builder.gep(context.make_array(array_type)(context, builder, array).data, [start])
    return builder.load(builder.bitcast(first, _BLOCK.as_pointer()), align=4)


def _equal_lanes(builder: Any, left: Any, right: Any) -> Any:
    bits = builder.bitcast(builder.icmp_signed("==", left, right), ir.IntType(BLOCK_LEN))
    return builder.zext(bits, ir.IntType(64))


@primitive
def token_mask(_typer: Any, tokens: Any, _start: Any, _token: Any) -> Any:
    """Where the block at `start` holds `token`."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        array, start, token = arguments
        zeros = _BLOCK(None)
        first_lane = builder.insert_element(zeros, token, ir.IntType(32)(0))
        every_lane = builder.shuffle_vector(first_lane, zeros, zeros)
        return _equal_lanes(
            builder, _load_block(context, builder, tokens, array, start), every_lane
        )

    return types.int64(tokens, types.int64, types.int32), emit


@primitive
def _agreement_mask(_typer: Any, tokens: Any, _start: Any, _other_start: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        array, *starts = arguments
        left, right = (_load_block(context, builder, tokens, array, start) for start in starts)
        return _equal_lanes(builder, left, right)

    return types.int64(tokens, types.int64, types.int64), emit


@kernel
def lowest_bit(mask: int) -> int:
    return int(trailing_zeros(mask))


@kernel
def highest_bit(mask: int) -> int:
    return int(63 - leading_zeros(mask))


@kernel
def match_len(tokens: Int32Array, earlier_end: int, end: int, len_max: int) -> int:
    """How many tokens before `earlier_end` equal those before `end`, up to `len_max`."""
    limit = min(len_max, earlier_end)
    matched = 0
    while matched < limit:
        matched += BLOCK_LEN
        differences = _agreement_mask(tokens, earlier_end - matched, end - matched) ^ _FULL_MASK
        if differences:
            return min(limit, matched - 1 - highest_bit(differences))
    return limit
