"""Small integer and float tricks for kernels."""

from collections.abc import Callable
from typing import Any, Final, cast

import numpy as np
from numba.core import types
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from ngramd.shm.native.compiler import kernel, primitive

MULTIPLIER: Final = 0x2545F4914F6CDD1D  # Odd, with well-mixed bits.
LOW_32_BITS: Final = 0xFFFFFFFF

float32: Final = cast(Callable[[float], float], np.float32)


@kernel
def add_multiply(left: int, right: int, factor: int) -> int:
    """Modulo 2**64. numba lets LLVM assume that signed arithmetic never overflows."""
    return int(np.int64((np.uint64(left) + np.uint64(right)) * np.uint64(factor)))


@kernel
def scale_hash(hashed: int, count: int) -> int:
    """Map a hash's upper half onto `range(count)`, with no division."""
    return ((hashed >> 32 & LOW_32_BITS) * count) >> 32


@kernel
def magnitude(count: int) -> float:
    """About log2(1 + count) / 4, read off a float's exponent and mantissa."""
    bits = np.float32(count + 1).view(np.int32) - (127 << 23)
    return float32(int(bits)) * float32(2.0**-25)


@kernel
def lowest_bit(mask: int) -> int:
    return int(trailing_zeros(mask))


@kernel
def highest_bit(mask: int) -> int:
    """Or -1."""
    return int(63 - leading_zeros(mask))


@primitive
def count_bits(_typer: Any, _mask: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), emit
