"""Atomic access to a struct's int64 fields, as in `load_acquire(side, "written")`.

numba has no CPU atomics. It may keep a plain load out of a loop and reorder plain stores, so
every word that another process reads or writes at the same time goes through here.
"""

import platform
from typing import Any, Final

from llvmlite import ir
from numba.core.types import boolean, int64, void

from ngramd.shm.native.compiler import Call, call_llvm, primitive
from ngramd.shm.native.memory import field_pointer

_SPIN_HINT: Final = (
    ("llvm.aarch64.isb", [ir.IntType(32)(15)])
    if platform.machine() == "aarch64"
    else ("llvm.x86.sse2.pause", [])
)


@primitive(lambda record, field: int64(record, field))
def load_acquire(call: Call, record: Any, field: str) -> Any:
    return call.builder.load_atomic(field_pointer(call, record, field), "acquire", 8)


@primitive(lambda record, field, _value: void(record, field, int64))
def store_release(call: Call, record: Any, field: str, value: Any) -> None:
    call.builder.store_atomic(value, field_pointer(call, record, field), "release", 8)


@primitive(lambda record, field, _amount: int64(record, field, int64))
def add(call: Call, record: Any, field: str, amount: Any) -> Any:
    """Add to the field, and return its previous value."""
    return call.builder.atomic_rmw("add", field_pointer(call, record, field), amount, "seq_cst")


@primitive(lambda record, field, _expected, _value: boolean(record, field, int64, int64))
def replace(call: Call, record: Any, field: str, expected: Any, value: Any) -> Any:
    """Compare and swap: store `value` if the field holds `expected`. Return whether it did."""
    pointer = field_pointer(call, record, field)
    outcome = call.builder.cmpxchg(pointer, expected, value, "seq_cst", "seq_cst")
    return call.builder.extract_value(outcome, 1)


@primitive(lambda record, field, _value: int64(record, field, int64))
def exchange(call: Call, record: Any, field: str, value: Any) -> Any:
    """Store `value` and return the field's previous value, with acquire ordering."""
    return call.builder.atomic_rmw("xchg", field_pointer(call, record, field), value, "acquire")


@primitive(void())
def full_fence(call: Call) -> None:
    """Keep later loads from passing earlier stores, which acquire and release alone allow."""
    call.builder.fence("seq_cst")


@primitive(void())
def spin_hint(call: Call) -> None:
    """Let a sibling hardware thread run during a spin."""
    name, operands = _SPIN_HINT
    call_llvm(call.builder, name, ir.VoidType(), operands)
