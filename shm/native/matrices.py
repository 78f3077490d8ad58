"""The two products of a small network, on float32s at addresses. Sizes must be constants."""

from typing import Any, Final

from llvmlite import ir
from numba.core import types

from ngramd.shm.native.compiler import call_llvm, primitive
from ngramd.shm.native.vectors import emit_load, emit_splat, emit_store

_FLOAT: Final = ir.FloatType()
_FLOAT_BYTES: Final = 4
# Floats of partial sums: enough that an addition need not wait for the one before it, and few
# enough to stay in AVX2's registers.
_SUMS_LEN: Final = 64


@primitive
def add_product(
    _typer: Any, _sums: Any, _start: Any, _inputs: Any, _weights: Any, rows: Any, columns: Any
) -> Any:
    """sums = start + inputs @ weights."""
    width = columns.literal_value
    row_type = ir.VectorType(_FLOAT, width)

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        sums, start, inputs, weights = arguments[:4]
        partial = [emit_load(builder, start, row_type)] + [row_type(-0.0)] * (
            _SUMS_LEN // width - 1
        )
        for offset in range(0, rows.literal_value * _FLOAT_BYTES, _FLOAT_BYTES):
            value = emit_load(builder, builder.add(inputs, inputs.type(offset)), _FLOAT)
            row = emit_load(builder, builder.add(weights, weights.type(offset * width)), row_type)
            encoded_options = [emit_splat(builder, value, width), row, partial.pop(0)]
            partial.append(
                call_llvm(builder, f"llvm.fmuladd.v{width}f32", row_type, encoded_options)
            )
        while len(partial) > 1:
            partial.append(builder.fadd(partial.pop(0), partial.pop(0)))
        emit_store(builder, sums, partial[0])

    return types.void(*[types.int64] * 4, rows, columns), emit


@primitive
def rectified_dot(_typer: Any, _values: Any, _weights: Any, length: Any) -> Any:
    """max(values, 0) @ weights."""
    kind = ir.VectorType(_FLOAT, length.literal_value)

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        values, weights = (emit_load(builder, address, kind) for address in arguments[:2])
        positive = builder.select(builder.fcmp_ordered(">", values, kind(0.0)), values, kind(0.0))
        operands = [_FLOAT(-0.0), builder.fmul(positive, weights)]
        name = f"llvm.vector.reduce.fadd.v{kind.count}f32"
        return call_llvm(builder, name, _FLOAT, operands, ("reassoc",))

    return types.float32(types.int64, types.int64, length), emit
