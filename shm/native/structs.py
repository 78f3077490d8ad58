"""Declare a memory layout once, for both Python (ctypes) and compiled code (numba)."""

import ctypes
import inspect
import mmap
from typing import Annotated, Any, Final, TypeAlias, TypeVar, get_args, get_origin

WORD_BYTES: Final = 4  # A word is an int32.

Int32: TypeAlias = Annotated[int, "32 bits"]
Float64: TypeAlias = Annotated[float, "64 bits"]

_SCALARS: Final = {
    int: ctypes.c_int64,
    Int32: ctypes.c_int32,
    float: ctypes.c_float,
    Float64: ctypes.c_double,
    bool: ctypes.c_bool,
}


class Struct(ctypes.Structure):
    """The base class of every layout. Decorate each subclass with `struct`."""


StructT = TypeVar("StructT", bound=Struct)


def struct(cls: type[StructT]) -> type[StructT]:
    """Lay out the annotated fields in order.

    `int` is an int64, `float` a float32, `bool` a byte, `Annotated[list[T], n]` an array of n,
    and any other annotation a nested struct.
    """
    cls._fields_ = [(name, _ctype(hint)) for name, hint in inspect.get_annotations(cls).items()]
    return cls


def allocate(layout: type[StructT]) -> StructT:
    """Return a zeroed, page-aligned struct. Only used pages take memory, and a fork gets a copy."""
    return layout.from_buffer(mmap.mmap(-1, ctypes.sizeof(layout), flags=mmap.MAP_PRIVATE))


def _ctype(hint: Any) -> Any:
    if get_origin(hint) is Annotated and hint not in _SCALARS:
        sequence, count = get_args(hint)
        return _ctype(get_args(sequence)[0]) * count
    return _SCALARS.get(hint, hint)
