"""Small integer and float tricks that both drafters use."""

from collections.abc import Callable
from typing import Final, cast

import numpy as np

from ngramd.shm.native.compiler import kernel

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
