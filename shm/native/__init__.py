"""What numba lacks for systems code: structs, atomics, vectors, libc and CPython's C API."""
