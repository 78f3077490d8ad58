"""Atomic access to a struct's int64 fields: `load_acquire(side, "tail")`.

numba has no CPU atomics. It may keep a plain load out of a loop and reorder plain stores, so
every word that another process reads or writes at the same time goes through here.
"""

import platform
from typing import Any, Final

from llvmlite import ir
from numba.core import types

from ngramd.shm.native.compiler import call_llvm, primitive
from ngramd.shm.native.memory import field_pointer

_SPIN_HINT: Final = (
    ("llvm.aarch64.isb", [ir.IntType(32)(15)])
    if platform.machine() == "aarch64"
    else ("llvm.x86.sse2.pause", [])
)


@primitive
def load_acquire(_typer: Any, record: Any, field: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = field_pointer(builder, record, arguments[0], field.literal_value)
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(record, field), emit


@primitive
def store_release(_typer: Any, record: Any, field: Any, _value: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = field_pointer(builder, record, arguments[0], field.literal_value)
        builder.store_atomic(arguments[2], pointer, "release", 8)

    return types.void(record, field, types.int64), emit


@primitive
def add(_typer: Any, record: Any, field: Any, _amount: Any) -> Any:
    """Return the value before."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = field_pointer(builder, record, arguments[0], field.literal_value)
        return builder.atomic_rmw("add", pointer, arguments[2], "seq_cst")

    return types.int64(record, field, types.int64), emit


@primitive
def replace(_typer: Any, record: Any, field: Any, _expected: Any, _value: Any) -> Any:
    """Store the value if the field holds what is expected, and return whether it did."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = field_pointer(builder, record, arguments[0], field.literal_value)
        outcome = builder.cmpxchg(pointer, arguments[2], arguments[3], "seq_cst", "seq_cst")
        return builder.extract_value(outcome, 1)

    return types.boolean(record, field, types.int64, types.int64), emit


@primitive
def exchange(_typer: Any, record: Any, field: Any, _value: Any) -> Any:
    """Store, and return the value before, with acquire."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = field_pointer(builder, record, arguments[0], field.literal_value)
        return builder.atomic_rmw("xchg", pointer, arguments[2], "acquire")

    return types.int64(record, field, types.int64), emit


@primitive
def full_fence(_typer: Any) -> Any:
    """No later load passes an earlier store, which acquire and release alone allow."""

    def emit(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@primitive
def spin_hint(_typer: Any) -> Any:
    """Let a sibling hardware thread run during a spin."""

    def emit(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        name, operands = _SPIN_HINT
        call_llvm(builder, name, ir.VoidType(), operands)

    return types.void(), emit
