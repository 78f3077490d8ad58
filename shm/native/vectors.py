"""SIMD for compiled code: vectors of int32s as values, and a small network's float32 products.

Vectors take `+ - & | ^ << >> == >`, with a vector or an integer on the right. A comparison gives a
mask, for `select` and `as_bits`. Every length and matrix size must be a compile-time constant.
"""

import operator
from collections.abc import Callable
from typing import Any, Final, TypeAlias

from llvmlite import ir
from numba.core import types
from numba.core.types import int32, int64, void
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from ngramd.shm.native.compiler import Call, call_llvm, primitive
from ngramd.shm.native.structs import WORD_BYTES

Vector: TypeAlias = Any

_INT32: Final = ir.IntType(32)
_INT64: Final = ir.IntType(64)
_FLOAT: Final = ir.FloatType()
# How many floats of partial sums `add_product` keeps: enough that an addition need not wait for the
# one before it, and few enough to stay in AVX2's registers.
_SUMS_LEN: Final = 64


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, length: int, bits: int = 32) -> None:
        self.length, self.bits = length, bits
        super().__init__(f"vector_of_{length}_int{bits}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.IntType(kind.bits), kind.length))


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=WORD_BYTES)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=WORD_BYTES)


def _splat(builder: Any, value: Any, length: int) -> Any:
    """Emit a vector that repeats `value`, unless that is a vector already."""
    if isinstance(value.type, ir.VectorType):
        return value
    zeros = ir.VectorType(value.type, length)(None)
    first = builder.insert_element(zeros, value, _INT32(0))
    return builder.shuffle_vector(first, zeros, ir.VectorType(_INT32, length)(None))


def _operand(given: Any) -> Any:
    return given if isinstance(given, _VectorType) else int32


def _define(symbol: Callable[..., Any], emit: Callable[..., Any], bits: int | None = None) -> None:
    """Define a binary operator on vectors. `bits` is 1 for a comparison, which gives a mask."""

    class Typer(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: tuple[Any, ...], _keywords: dict[str, Any]) -> Any:
            left = arguments[0]
            if not isinstance(left, _VectorType):
                return None
            return _VectorType(left.length, bits or left.bits)(left, _operand(arguments[1]))

    def lower(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        left, right = arguments
        return emit(builder, left, _splat(builder, right, left.type.count))

    infer_global(symbol)(Typer)
    lower_builtin(symbol, _VectorType, types.Any)(lower)


_define(operator.add, ir.IRBuilder.add)
_define(operator.sub, ir.IRBuilder.sub)
_define(operator.and_, ir.IRBuilder.and_)
_define(operator.or_, ir.IRBuilder.or_)
_define(operator.xor, ir.IRBuilder.xor)
_define(operator.lshift, ir.IRBuilder.shl)
_define(operator.rshift, ir.IRBuilder.ashr)
_define(operator.eq, lambda builder, *pair: builder.icmp_signed("==", *pair), bits=1)
_define(operator.gt, lambda builder, *pair: builder.icmp_signed(">", *pair), bits=1)


@primitive(lambda _address, length: _VectorType(length.literal_value)(int64, length))
def load_vector(call: Call, address: Any, length: int) -> Any:
    return _load(call.builder, address, ir.VectorType(_INT32, length))


@primitive(lambda _address, length: _VectorType(length.literal_value)(int64, length))
def load_low_halves(call: Call, address: Any, length: int) -> Any:
    """Load `length` int64s, and return a vector of their low 32 bits."""
    wide = _load(call.builder, address, ir.VectorType(_INT64, length))
    return call.builder.trunc(wide, ir.VectorType(_INT32, length))


@primitive(lambda _address, vector: void(int64, vector))
def store_vector(call: Call, address: Any, vector: Any) -> None:
    _store(call.builder, address, vector)


@primitive(lambda _value, length: _VectorType(length.literal_value)(int32, length))
def splat(call: Call, value: Any, length: int) -> Any:
    return _splat(call.builder, value, length)


@primitive(lambda length: _VectorType(length.literal_value)(length))
def count_up(_call: Call, length: int) -> Any:
    """Return the vector 0, 1, 2 and so on."""
    return ir.VectorType(_INT32, length)(list(range(length)))


@primitive(lambda mask, *choices: _VectorType(mask.length)(mask, *map(_operand, choices)))
def select(call: Call, mask: Any, if_true: Any, if_false: Any) -> Any:
    choices = (_splat(call.builder, one, mask.type.count) for one in (if_true, if_false))
    return call.builder.select(mask, *choices)


@primitive(lambda vector, _limit: _VectorType(vector.length, bits=1)(vector, int32))
def is_within(call: Call, vector: Any, limit: Any) -> Any:
    """Return the mask of `0 <= vector < limit`."""
    return call.builder.icmp_unsigned("<", vector, _splat(call.builder, limit, vector.type.count))


@primitive(lambda mask: int64(mask))
def as_bits(call: Call, mask: Any) -> Any:
    """Pack a mask into an integer, with element i in bit i."""
    return call.builder.zext(call.builder.bitcast(mask, ir.IntType(mask.type.count)), _INT64)


@primitive(lambda vector: vector(vector))
def float_bits(call: Call, vector: Any) -> Any:
    """Convert each element to a float32, and return the floats' bits."""
    floats = call.builder.sitofp(vector, ir.VectorType(_FLOAT, vector.type.count))
    return call.builder.bitcast(floats, vector.type)


@primitive(lambda vector: vector(vector))
def ranks_of(call: Call, vector: Any) -> Any:
    """Return, for each element, how many of the others are below it."""
    builder, ranks, indexes = call.builder, vector.type(None), list(range(vector.type.count))
    for shift in indexes[1:]:
        rotation = vector.type(indexes[shift:] + indexes[:shift])
        is_above = builder.icmp_signed(
            ">", vector, builder.shuffle_vector(vector, vector, rotation)
        )
        ranks = builder.add(ranks, builder.zext(is_above, vector.type))
    return ranks


def _reduction(operation: str) -> Callable[..., Any]:
    @primitive(lambda vector: int64(vector))
    def reduce(call: Call, vector: Any) -> Any:
        name = f"llvm.vector.reduce.{operation}.v{vector.type.count}i32"
        return call.builder.sext(call_llvm(call.builder, name, _INT32, [vector]), _INT64)

    return reduce


sum_of: Final = _reduction("add")
highest_of: Final = _reduction("smax")
lowest_of: Final = _reduction("smin")


@primitive(lambda *given: void(int64, int64, int64, int64, *given[4:]))
def add_product(
    call: Call, sums: Any, start: Any, inputs: Any, weights: Any, rows: int, columns: int
) -> None:
    """Compute `sums = start + inputs @ weights`. Those four are addresses of float32s."""
    builder, row_type = call.builder, ir.VectorType(_FLOAT, columns)
    partial = [_load(builder, start, row_type)] + [row_type(-0.0)] * (_SUMS_LEN // columns - 1)
    for offset in range(0, rows * WORD_BYTES, WORD_BYTES):
        value = _load(builder, builder.add(inputs, _INT64(offset)), _FLOAT)
        row = _load(builder, builder.add(weights, _INT64(offset * columns)), row_type)
        operands = [_splat(builder, value, columns), row, partial.pop(0)]
        partial.append(call_llvm(builder, f"llvm.fmuladd.v{columns}f32", row_type, operands))
    while len(partial) > 1:
        partial.append(builder.fadd(partial.pop(0), partial.pop(0)))
    _store(builder, sums, partial[0])


@primitive(lambda _values, _weights, length: types.float32(int64, int64, length))
def rectified_dot(call: Call, values: Any, weights: Any, length: int) -> Any:
    """Return `max(values, 0) @ weights`. Those two are addresses of float32s."""
    builder, kind = call.builder, ir.VectorType(_FLOAT, length)
    values, weights = _load(builder, values, kind), _load(builder, weights, kind)
    positive = builder.select(builder.fcmp_ordered(">", values, kind(0.0)), values, kind(0.0))
    operands = [_FLOAT(-0.0), builder.fmul(positive, weights)]
    name = f"llvm.vector.reduce.fadd.v{length}f32"
    return call_llvm(builder, name, _FLOAT, operands, ("reassoc",))
