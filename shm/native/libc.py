"""The C library calls that compiled code makes. Pointers are passed as int64 addresses."""

import fcntl
import time
from typing import Any, Final

from llvmlite import ir
from numba.core import cgutils, types

from ngramd.shm.native.compiler import Call, kernel, primitive
from ngramd.shm.native.linux import FUTEX_WAIT, FUTEX_WAKE, SYS_FUTEX
from ngramd.shm.native.memory import struct_at
from ngramd.shm.native.structs import Struct, struct

_CLOCK_MONOTONIC: Final = time.CLOCK_MONOTONIC
_GET_LOCK, _WRITE_LOCK, _NO_LOCK = fcntl.F_OFD_GETLK, fcntl.F_WRLCK, fcntl.F_UNLCK
_NS_PER_S: Final = 1_000_000_000


def external(name: str, arguments: int, result: types.Type = types.int64) -> Any:
    """Declare a C function of this process whose arguments are all integers or pointers."""
    return types.ExternalFunction(name, result(*[types.int64] * arguments))


malloc: Final = external("malloc", 1)
calloc: Final = external("calloc", 2)
realloc: Final = external("realloc", 2)
free: Final = external("free", 1, types.void)
# Unlike a memset, this is not optimised away before a `free`.
explicit_bzero: Final = external("explicit_bzero", 2, types.void)
madvise: Final = external("madvise", 3, types.int32)
getpid: Final = external("getpid", 0, types.int32)
sched_getcpu: Final = external("sched_getcpu", 0, types.int32)
sched_getaffinity: Final = external("sched_getaffinity", 3, types.int32)
sched_setaffinity: Final = external("sched_setaffinity", 3, types.int32)
_clock_gettime: Final = external("clock_gettime", 2, types.int32)
_fcntl: Final = external("fcntl", 3, types.int32)
_syscall: Final = external("syscall", 5)


@struct
class _Timespec(Struct):
    seconds: int
    nanoseconds: int


@struct
class _Flock(Struct):
    kind: int  # Two shorts: `l_type`, and `l_whence`, which stays 0 (SEEK_SET).
    start: int
    length: int
    pid: int


@primitive(types.int64())
def _stack_buffer(call: Call) -> Any:
    """Return the address of 32 bytes in the caller's frame, enough for either struct above."""
    int64 = ir.IntType(64)
    return call.builder.ptrtoint(cgutils.alloca_once(call.builder, ir.ArrayType(int64, 4)), int64)


@kernel
def monotonic_ns() -> int:
    """Read the same clock as Python's `time.monotonic_ns`."""
    address = _stack_buffer()
    _clock_gettime(_CLOCK_MONOTONIC, address)
    now: _Timespec = struct_at(_Timespec, address)
    return now.seconds * _NS_PER_S + now.nanoseconds


@kernel
def futex_wait(word_address: int, expected: int, timeout_ns: int) -> None:
    """Sleep if the word's low 32 bits still equal `expected`. It may return early."""
    address = _stack_buffer()
    timeout = struct_at(_Timespec, address)
    timeout.seconds = timeout_ns // _NS_PER_S
    timeout.nanoseconds = timeout_ns % _NS_PER_S
    _syscall(SYS_FUTEX, word_address, FUTEX_WAIT, expected & 0xFFFFFFFF, address)


@kernel
def futex_wake(word_address: int) -> None:
    _syscall(SYS_FUTEX, word_address, FUTEX_WAKE, 1, 0)


@kernel
def is_locked_elsewhere(fd: int, byte: int) -> bool:
    """Return whether another open file description locks the byte. An error counts as locked."""
    address = _stack_buffer()
    lock = struct_at(_Flock, address)
    lock.kind, lock.start, lock.length, lock.pid = _WRITE_LOCK, byte, 1, 0
    return bool(_fcntl(fd, _GET_LOCK, address) != 0 or lock.kind != _NO_LOCK)
