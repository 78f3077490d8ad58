"""View raw addresses as structs and arrays, in compiled code."""

from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import from_dtype
from numba.core import cgutils, types
from numba.extending import typeof_impl
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from ngramd.shm.native.compiler import call_llvm, kernel, primitive
from ngramd.shm.native.structs import WORD_BYTES, Struct, struct

Int32Array: TypeAlias = NDArray[np.int32]
Words: TypeAlias = Int32Array | list[int]  # Also an array inside a struct.


@struct
class Span(Struct):
    """A run of int32 words, somewhere."""

    address: int
    size: int


@typeof_impl.register(type(Struct))  # type: ignore[untyped-decorator]
def _type_struct_class(value: type, _context: Any) -> types.Type | None:
    return types.DType(from_dtype(np.dtype(value))) if issubclass(value, Struct) else None


@primitive
def struct_at(_typer: Any, layout: Any, _address: Any) -> Any:
    """`struct_at(Layout, address)`: the struct itself, not a copy."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[1], context.get_value_type(signature.return_type))

    return layout.dtype(layout, types.int64), emit


@primitive
def address_of(_typer: Any, instance: Any) -> Any:
    """The address of a struct, or of an array's first element."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = arguments[0]
        if isinstance(instance, types.Array):
            pointer = context.make_array(instance)(context, builder, pointer).data
        return builder.ptrtoint(pointer, ir.IntType(64))

    return types.int64(instance), emit


@primitive
def words(_typer: Any, span: Any) -> Any:
    """A `Span` as an array, which NUMBA_BOUNDSCHECK=1 can check."""
    array_type = types.Array(types.int32, 1, "C")

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address, size = (
            builder.load(field_pointer(builder, span, arguments[0], name))
            for name in ("address", "size")
        )
        array = context.make_array(array_type)(context, builder)
        data = builder.inttoptr(address, array.data.type)
        stride = context.get_constant(types.intp, WORD_BYTES)
        populate_array(array, data, [size], [stride], itemsize=stride, meminfo=None)
        return array._getvalue()

    return array_type(span), emit


@primitive
def read_at(_typer: Any, number: Any, _address: Any) -> Any:
    """`read_at(np.int32, address)`: a signed integer as an int64, at any alignment."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[1], context.get_value_type(number.dtype).as_pointer())
        return context.cast(builder, builder.load(pointer, align=1), number.dtype, types.int64)

    return types.int64(number, types.int64), emit


@primitive
def prefetch(_typer: Any, _address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        int32 = ir.IntType(32)
        operands = [pointer, int32(0), int32(3), int32(1)]  # Read, keep, data.
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), operands)

    return types.void(types.int64), emit


@primitive
def clear(_typer: Any, _address: Any, _size_bytes: Any) -> Any:
    """A memset to zero that the compiler can unroll."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t), arguments[1], 0)

    return types.void(types.int64, types.int64), emit


@kernel
def word_address(array: Words, position: int) -> int:
    return int(address_of(array) + position * WORD_BYTES)


@primitive
def copy_bytes(_typer: Any, _target: Any, _source: Any, _size_bytes: Any) -> Any:
    """A memmove that the compiler can unroll."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(one, cgutils.voidptr_t) for one in arguments[:2])
        cgutils.raw_memmove(builder, target, source, arguments[2], 1)

    return types.void(*[types.int64] * 3), emit


@kernel
def copy_words(source: Words, start: int, target: Words, offset: int, count: int) -> None:
    """A few words take two moves that overlap, where a loop would mispredict its end."""
    if count <= 0:
        return
    # Copying the last word first lets NUMBA_BOUNDSCHECK=1 check the whole run.
    target[np.uint64(offset + count - 1)] = source[np.uint64(start + count - 1)]
    to, of, size_bytes = (
        word_address(target, offset),
        word_address(source, start),
        count * WORD_BYTES,
    )
    if count < 4:
        target[np.uint64(offset)] = source[np.uint64(start)]
        target[np.uint64(offset + (count >> 1))] = source[np.uint64(start + (count >> 1))]
    elif count <= 8:
        copy_bytes(to, of, 16)
        copy_bytes(to + size_bytes - 16, of + size_bytes - 16, 16)
    else:
        copy_bytes(to, of, size_bytes)


def field_pointer(builder: Any, record_type: Any, record: Any, field: str) -> Any:
    """For primitives: the LLVM pointer to an int64 field."""
    return cgutils.get_record_member(builder, record, record_type.offset(field), ir.IntType(64))
