"""Read and build Python objects in compiled code, through CPython's stable ABI.

Converting lists of tokens in Python or numpy would cost more than all the rest of a step.
Objects are passed as int64 addresses, and the caller holds the GIL.
"""

from typing import Annotated, Any, Final, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import NativeValue, box, models, register_model, unbox

from ngramd.shm.native.compiler import kernel, primitive
from ngramd.shm.native.libc import external
from ngramd.shm.native.memory import read_at
from ngramd.shm.native.structs import Int32, Struct, struct

NOT_AN_INT: Final = -(1 << 63)
_TYPE_OFFSET: Final = object.__basicsize__ - 8  # An object's header ends with its type.
_STRIDES_AND_FORMAT: Final = 0x1C  # PyBUF_RECORDS_RO

list_size: Final = external("PyList_Size", 1)
list_item: Final = external("PyList_GetItem", 2)
new_list: Final = external("PyList_New", 1)
set_list_item: Final = external("PyList_SetItem", 3, types.int32)  # Takes over the reference.
new_int: Final = external("PyLong_FromLongLong", 1)
new_bytearray: Final = external("PyByteArray_FromStringAndSize", 2)
bytearray_data: Final = external("PyByteArray_AsString", 1)
release_object: Final = external("Py_DecRef", 1, types.void)
release_buffer: Final = external("PyBuffer_Release", 1, types.void)
drop_gil: Final = external("PyEval_SaveThread", 0)  # Its result is for `take_gil`.
take_gil: Final = external("PyEval_RestoreThread", 1, types.void)
_hold_object: Final = external("Py_IncRef", 1, types.void)
_get_buffer: Final = external("PyObject_GetBuffer", 3, types.int32)
_as_int64: Final = external("PyLong_AsLongLong", 1)
_error_occurred: Final = external("PyErr_Occurred", 0)
_clear_error: Final = external("PyErr_Clear", 0, types.void)


class _ObjectType(types.Opaque):  # type: ignore[misc]
    """Crosses between Python and an entry point untouched."""


OBJECT: Final = _ObjectType("ngramd_object")
PyObject: TypeAlias = Annotated[Any, OBJECT]  # Marks such a parameter for `compile_entry`.
register_model(_ObjectType)(models.OpaqueModel)
unbox(_ObjectType)(lambda _type, pointer, _context: NativeValue(pointer))
box(_ObjectType)(lambda _type, pointer, _context: pointer)


@struct
class PyBuffer(Struct):
    """CPython's `Py_buffer`."""

    data: int
    owner: int
    size_bytes: int
    item_bytes: int
    readonly: Int32
    dimensions: Int32
    format: int
    shape: int
    strides: int
    suboffsets: int
    internal: int


@primitive
def from_object(_typer: Any, _value: Any) -> Any:
    """An entry point's `PyObject` argument as an address: a borrowed reference."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], ir.IntType(64))

    return types.int64(OBJECT), emit


@primitive
def to_object(_typer: Any, _address: Any) -> Any:
    """An owned reference for an entry point to return. 0 raises the pending Python error."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(OBJECT))

    return OBJECT(types.int64), emit


@primitive
def _symbol_address(_typer: Any, name: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        symbol = context.get_python_api(builder).get_c_object(name.literal_value)
        return builder.ptrtoint(symbol, ir.IntType(64))

    return types.int64(name), emit


@kernel
def none() -> int:
    """An owned reference to None."""
    address: int = _symbol_address("_Py_NoneStruct")
    _hold_object(address)
    return address


@kernel
def is_list(value: int) -> bool:
    return bool(read_at(np.int64, value + _TYPE_OFFSET) == _symbol_address("PyList_Type"))


@kernel
def read_int(value: int) -> int:
    """The value of a plain int that fits int64, or NOT_AN_INT. Runs no Python code."""
    if read_at(np.int64, value + _TYPE_OFFSET) != _symbol_address("PyLong_Type"):
        return NOT_AN_INT
    number: int = _as_int64(value)
    if number == -1 and _error_occurred():
        _clear_error()
        return NOT_AN_INT
    return number


@kernel
def try_get_buffer(value: int, buffer_address: int) -> bool:
    """Fill a `PyBuffer`, which the caller must then release."""
    if _get_buffer(value, buffer_address, _STRIDES_AND_FORMAT) == 0:
        return True
    _clear_error()
    return False
