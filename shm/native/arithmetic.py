"""Integer and float helpers for compiled code."""

import math
from collections.abc import Callable
from typing import Any, Final, cast

import numpy as np
from numba.core import types
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from ngramd.shm.native.compiler import Call, kernel, primitive

MULTIPLIER: Final = 0x2545F4914F6CDD1D  # Odd, with well-mixed bits.
LOW_32_BITS: Final = 0xFFFFFFFF

float32: Final = cast(Callable[[float], float], np.float32)
_DOUBLINGS_PER_E: Final = float32(math.log2(math.e))


@kernel
def add_multiply(left: int, right: int, factor: int) -> int:
    """Return (left + right) * factor modulo 2**64. LLVM assumes that signed sums never wrap."""
    return int(np.int64((np.uint64(left) + np.uint64(right)) * np.uint64(factor)))


@kernel
def scale_hash(hashed: int, count: int) -> int:
    """Map a hash's upper half onto `range(count)`, with no division."""
    return ((hashed >> 32 & LOW_32_BITS) * count) >> 32


@kernel
def magnitude(count: int) -> float:
    """Approximate log2(1 + count) / 4 from a float's exponent and mantissa."""
    bits = np.float32(count + 1).view(np.int32) - (127 << 23)
    return float32(int(bits)) * float32(2.0**-25)


@kernel
def exponential(power: float) -> float:
    """Return e**power within 0.03%, without libm. The power is clamped, so sums stay finite."""
    doublings = max(min(power, float32(30)), float32(-30)) * _DOUBLINGS_PER_E
    whole = int(doublings + float32(64)) - 64
    part = doublings - float32(whole)
    cubic = float32(0.6951786) + part * (float32(0.2261273) + part * float32(0.0782442))
    power_of_two: Any = np.int32((whole + 127) << 23).view(np.float32)
    return float32((float32(1) + part * cubic) * power_of_two)


@kernel
def lowest_bit(mask: int) -> int:
    return int(trailing_zeros(mask))


@kernel
def highest_bit(mask: int) -> int:
    """Return the index of the highest set bit, or -1 if no bit is set."""
    return int(63 - leading_zeros(mask))


@primitive(types.int64(types.int64))
def count_bits(call: Call, mask: Any) -> Any:
    return call.builder.ctpop(mask)
