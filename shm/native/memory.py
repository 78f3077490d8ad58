"""View raw addresses as structs and arrays, in compiled code."""

from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import from_dtype
from numba.core import cgutils, types
from numba.core.types import int64, void
from numba.extending import typeof_impl
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from ngramd.shm.native.compiler import Call, call_llvm, kernel, primitive
from ngramd.shm.native.structs import WORD_BYTES, Struct, struct

Int32Array: TypeAlias = NDArray[np.int32]
Words: TypeAlias = Int32Array | list[int]  # An array inside a struct is annotated as a list.


@struct
class Span(Struct):
    """The address and length of a run of int32 words."""

    address: int
    size: int


@typeof_impl.register(type(Struct))  # type: ignore[untyped-decorator]
def _type_struct_class(value: type, _context: Any) -> types.Type | None:
    """Let compiled code pass a struct's class as an argument, as to `struct_at`."""
    return types.DType(from_dtype(np.dtype(value))) if issubclass(value, Struct) else None


@primitive(lambda layout, _address: layout.dtype(layout, int64))
def struct_at(call: Call, _layout: Any, address: Any) -> Any:
    """View an address as a struct, without copying: `struct_at(Layout, address)`."""
    return call.builder.inttoptr(address, call.context.get_value_type(call.signature.return_type))


@primitive(lambda instance: int64(instance))
def address_of(call: Call, instance: Any) -> Any:
    """Return the address of a struct, or of an array's first element."""
    context, builder, signature = call
    if isinstance(signature.args[0], types.Array):
        instance = context.make_array(signature.args[0])(context, builder, instance).data
    return builder.ptrtoint(instance, ir.IntType(64))


@primitive(lambda span: types.Array(types.int32, 1, "C")(span))
def words(call: Call, span: Any) -> Any:
    """View a `Span` as an array, whose indexes NUMBA_BOUNDSCHECK=1 can check."""
    context, builder, signature = call
    address, size = (builder.load(field_pointer(call, span, name)) for name in ("address", "size"))
    array = context.make_array(signature.return_type)(context, builder)
    data = builder.inttoptr(address, array.data.type)
    stride = context.get_constant(types.intp, WORD_BYTES)
    populate_array(array, data, [size], [stride], itemsize=stride, meminfo=None)
    return array._getvalue()


@primitive(lambda number_type, _address: int64(number_type, int64))
def read_at(call: Call, _number_type: Any, address: Any) -> Any:
    """Load a signed integer at any alignment, as an int64: `read_at(np.int32, address)`."""
    context, builder, signature = call
    dtype = signature.args[0].dtype
    pointer = builder.inttoptr(address, context.get_value_type(dtype).as_pointer())
    return context.cast(builder, builder.load(pointer, align=1), dtype, int64)


@primitive(void(int64))
def prefetch(call: Call, address: Any) -> None:
    """Start loading a cache line. Any address is safe."""
    int32 = ir.IntType(32)
    hints = [int32(0), int32(3), int32(1)]  # For reading, into every cache level, as data.
    pointer = call.builder.inttoptr(address, cgutils.voidptr_t)
    call_llvm(call.builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, *hints])


@primitive(void(int64, int64))
def clear(call: Call, address: Any, size_bytes: Any) -> None:
    """Zero memory, with a memset that the compiler can unroll."""
    cgutils.memset(call.builder, call.builder.inttoptr(address, cgutils.voidptr_t), size_bytes, 0)


@primitive(void(int64, int64, int64))
def copy_bytes(call: Call, target: Any, source: Any, size_bytes: Any) -> None:
    """Copy memory, with a memmove that the compiler can unroll."""
    target, source = (call.builder.inttoptr(one, cgutils.voidptr_t) for one in (target, source))
    cgutils.raw_memmove(call.builder, target, source, size_bytes, 1)


@primitive(lambda layout: int64(layout))
def size_of(call: Call, _layout: Any) -> Any:
    """Return a struct's size in bytes: `size_of(Layout)`."""
    return ir.IntType(64)(call.signature.args[0].dtype.size)


@primitive(lambda instance: void(instance))
def clear_struct(call: Call, instance: Any) -> None:
    cgutils.memset(call.builder, instance, ir.IntType(64)(call.signature.args[0].size), 0)


@primitive(lambda target, source: void(target, source))
def copy_struct(call: Call, target: Any, source: Any) -> None:
    """Overwrite a struct with another of the same layout."""
    size_bytes = ir.IntType(64)(call.signature.args[0].size)
    cgutils.raw_memmove(call.builder, target, source, size_bytes, 1)


@kernel
def word_address(array: Words, position: int) -> int:
    return int(address_of(array) + position * WORD_BYTES)


@kernel
def copy_words(source: Words, start: int, target: Words, offset: int, count: int) -> None:
    """Copy `count` words. Short runs take overlapping moves, as a loop would mispredict its end."""
    if count <= 0:
        return
    # Copying the last word first lets NUMBA_BOUNDSCHECK=1 check the whole run.
    target[np.uint64(offset + count - 1)] = source[np.uint64(start + count - 1)]
    to_address, from_address = word_address(target, offset), word_address(source, start)
    size_bytes = count * WORD_BYTES
    if count < 4:
        target[np.uint64(offset)] = source[np.uint64(start)]
        target[np.uint64(offset + (count >> 1))] = source[np.uint64(start + (count >> 1))]
    elif count <= 8:
        copy_bytes(to_address, from_address, 16)
        copy_bytes(to_address + size_bytes - 16, from_address + size_bytes - 16, 16)
    else:
        copy_bytes(to_address, from_address, size_bytes)


def field_pointer(call: Call, record: Any, field: str) -> Any:
    """Emit a pointer to an int64 field of `record`, which must be the call's first argument."""
    offset = call.signature.args[0].offset(field)
    return cgutils.get_record_member(call.builder, record, offset, ir.IntType(64))
