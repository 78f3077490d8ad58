"""Read and build Python objects in compiled code, through CPython's stable ABI.

A paced step of 32 requests (benchmarks/latency/suffix_step.py) takes 148 µs this way, and 246 µs
through numpy. Objects are passed as int64 addresses, and the caller holds the GIL.
"""

from typing import Annotated, Any, Final, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import NativeValue, box, models, register_model, unbox

from ngramd.shm.native.compiler import Call, kernel, primitive
from ngramd.shm.native.libc import external
from ngramd.shm.native.memory import read_at
from ngramd.shm.native.structs import Int32, Struct, struct

NOT_AN_INT: Final = -(1 << 63)
_TYPE_OFFSET: Final = object.__basicsize__ - 8  # An object's header ends with its type.
_STRIDES_AND_FORMAT: Final = 0x1C  # PyBUF_RECORDS_RO

list_size: Final = external("PyList_Size", 1)
list_item: Final = external("PyList_GetItem", 2)
new_list: Final = external("PyList_New", 1)
set_list_item: Final = external("PyList_SetItem", 3, types.int32)  # Steals the reference.
new_int: Final = external("PyLong_FromLongLong", 1)
new_bytearray: Final = external("PyByteArray_FromStringAndSize", 2)
bytearray_data: Final = external("PyByteArray_AsString", 1)
release_object: Final = external("Py_DecRef", 1, types.void)
release_buffer: Final = external("PyBuffer_Release", 1, types.void)
drop_gil: Final = external("PyEval_SaveThread", 0)  # Pass its result to `take_gil`.
take_gil: Final = external("PyEval_RestoreThread", 1, types.void)
_hold_object: Final = external("Py_IncRef", 1, types.void)
_get_buffer: Final = external("PyObject_GetBuffer", 3, types.int32)
_as_int64: Final = external("PyLong_AsLongLong", 1)
_error_occurred: Final = external("PyErr_Occurred", 0)
_clear_error: Final = external("PyErr_Clear", 0, types.void)


class _ObjectType(types.Opaque):  # type: ignore[misc]
    """The numba type of an object that enters or leaves an entry point without conversion."""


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


@primitive(types.int64(OBJECT))
def from_object(call: Call, value: Any) -> Any:
    """Return the address of an entry point's `PyObject` argument, as a borrowed reference."""
    return call.builder.ptrtoint(value, ir.IntType(64))


@primitive(OBJECT(types.int64))
def to_object(call: Call, address: Any) -> Any:
    """Turn an owned reference into an entry point's result. 0 raises the pending Python error."""
    return call.builder.inttoptr(address, call.context.get_value_type(OBJECT))


@primitive(lambda name: types.int64(name))
def _symbol_address(call: Call, name: str) -> Any:
    symbol = call.context.get_python_api(call.builder).get_c_object(name)
    return call.builder.ptrtoint(symbol, ir.IntType(64))


@kernel
def none() -> int:
    """Return an owned reference to None."""
    address: int = _symbol_address("_Py_NoneStruct")
    _hold_object(address)
    return address


@kernel
def is_list(value: int) -> bool:
    return bool(read_at(np.int64, value + _TYPE_OFFSET) == _symbol_address("PyList_Type"))


@kernel
def read_int(value: int) -> int:
    """Return the value of a plain int that fits int64, or NOT_AN_INT. No Python code runs."""
    if read_at(np.int64, value + _TYPE_OFFSET) != _symbol_address("PyLong_Type"):
        return NOT_AN_INT
    number: int = _as_int64(value)
    if number == -1 and _error_occurred():
        _clear_error()
        return NOT_AN_INT
    return number


@kernel
def try_get_buffer(value: int, buffer_address: int) -> bool:
    """Fill a `PyBuffer`, which the caller must release. Return False if the object has none."""
    if _get_buffer(value, buffer_address, _STRIDES_AND_FORMAT) == 0:
        return True
    _clear_error()
    return False
