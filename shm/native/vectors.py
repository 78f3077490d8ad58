"""Vectors of int32s as values in compiled code.

They take `+ - & | ^ << >> == >`, with a vector or an integer on the right. A comparison gives a
vector of truths, for `select` and `as_bits`.
"""

import operator
from collections.abc import Callable
from typing import Any, Final, TypeAlias

from llvmlite import ir
from numba.core import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from ngramd.shm.native.compiler import call_llvm, primitive
from ngramd.shm.native.structs import WORD_BYTES

Vector: TypeAlias = Any

_INT32: Final = ir.IntType(32)
_INT64: Final = ir.IntType(64)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, length: int, bits: int = 32) -> None:
        self.length, self.bits = length, bits
        super().__init__(f"vector_of_{length}_int{bits}")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(ir.IntType(self.bits), self.length)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, kind.llvm)


def emit_load(builder: Any, address: Any, kind: Any) -> Any:
    """For primitives."""
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=WORD_BYTES)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    """For primitives."""
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=WORD_BYTES)


def emit_splat(builder: Any, value: Any, length: int) -> Any:
    """For primitives: a vector of `value`, which may be one already."""
    if isinstance(value.type, ir.VectorType):
        return value
    zeros = ir.VectorType(value.type, length)(None)
    first = builder.insert_element(zeros, value, _INT32(0))
    return builder.shuffle_vector(first, zeros, ir.VectorType(_INT32, length)(None))


def _operand(given: Any) -> Any:
    return given if isinstance(given, _VectorType) else types.int32


def _define(symbol: Callable[..., Any], emit: Callable[..., Any], bits: int | None = None) -> None:
    class Typer(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: tuple[Any, ...], _keywords: dict[str, Any]) -> Any:
            left = arguments[0]
            if not isinstance(left, _VectorType):
                return None
            return _VectorType(left.length, bits or left.bits)(left, _operand(arguments[1]))

    def lower(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        left, right = arguments
        return emit(builder, left, emit_splat(builder, right, left.type.count))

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


@primitive
def load_vector(_typer: Any, _address: Any, length: Any) -> Any:
    kind = _VectorType(length.literal_value)

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return emit_load(builder, arguments[0], kind.llvm)

    return kind(types.int64, length), emit


@primitive
def load_low_halves(_typer: Any, _address: Any, length: Any) -> Any:
    """Of that many int64s."""
    kind = _VectorType(length.literal_value)

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        wide = emit_load(builder, arguments[0], ir.VectorType(_INT64, kind.length))
        return builder.trunc(wide, kind.llvm)

    return kind(types.int64, length), emit


@primitive
def store_vector(_typer: Any, _address: Any, vector: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        emit_store(builder, *arguments)

    return types.void(types.int64, vector), emit


@primitive
def splat(_typer: Any, _value: Any, length: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return emit_splat(builder, arguments[0], length.literal_value)

    return _VectorType(length.literal_value)(types.int32, length), emit


@primitive
def count_up(_typer: Any, length: Any) -> Any:
    """0, 1, 2 and so on."""
    kind = _VectorType(length.literal_value)
    return kind(length), lambda *_arguments: kind.llvm(list(range(kind.length)))


@primitive
def select(_typer: Any, truths: Any, if_true: Any, if_false: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.select(*(emit_splat(builder, one, truths.length) for one in arguments))

    return _VectorType(truths.length)(truths, _operand(if_true), _operand(if_false)), emit


@primitive
def is_within(_typer: Any, vector: Any, _limit: Any) -> Any:
    """From 0 up to, but not at, the limit."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        limits = emit_splat(builder, arguments[1], vector.length)
        return builder.icmp_unsigned("<", arguments[0], limits)

    return _VectorType(vector.length, bits=1)(vector, types.int32), emit


@primitive
def as_bits(_typer: Any, truths: Any) -> Any:
    """Bit i is for the i-th truth."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(truths.length)), _INT64)

    return types.int64(truths), emit


@primitive
def float_bits(_typer: Any, vector: Any) -> Any:
    """The bits of each number as a float32."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        floats = builder.sitofp(arguments[0], ir.VectorType(ir.FloatType(), vector.length))
        return builder.bitcast(floats, vector.llvm)

    return vector(vector), emit


@primitive
def ranks_of(_typer: Any, vector: Any) -> Any:
    """How many of the others each number is above."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        (numbers,), ranks, places = arguments, vector.llvm(None), list(range(vector.length))
        for turn in places[1:]:
            turned = ir.VectorType(_INT32, vector.length)(places[turn:] + places[:turn])
            others = builder.shuffle_vector(numbers, numbers, turned)
            is_above = builder.icmp_signed(">", numbers, others)
            ranks = builder.add(ranks, builder.zext(is_above, vector.llvm))
        return ranks

    return vector(vector), emit


def _reduction(operation: str) -> Callable[..., Any]:
    @primitive
    def reduce(_typer: Any, vector: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            name = f"llvm.vector.reduce.{operation}.v{vector.length}i32"
            return builder.sext(call_llvm(builder, name, _INT32, list(arguments)), _INT64)

        return types.int64(vector), emit

    return reduce


sum_of: Final = _reduction("add")
highest_of: Final = _reduction("smax")
lowest_of: Final = _reduction("smin")
