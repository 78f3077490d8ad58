"""What numba lacks for systems code: atomics, raw memory, libc and CPython's C API."""
