"""Linux constants and calls that Python's standard library lacks."""

import ctypes
import os
import platform
from typing import Final

SYS_FUTEX: Final = 98 if platform.machine() == "aarch64" else 202
# These lack FUTEX_PRIVATE_FLAG, because the sleeper and the waker are different processes.
FUTEX_WAIT: Final = 0
FUTEX_WAKE: Final = 1

MADV_POPULATE_WRITE: Final = 23  # Since Linux 5.14.
MADV_COLLAPSE: Final = 25  # Since Linux 6.1.
MAP_FIXED: Final = 0x10

PR_SET_PDEATHSIG: Final = 1

_MFD_CLOEXEC: Final = 1


def open_memory_file(name: str) -> int:
    """Create an anonymous file in memory. conda-forge's Python lacks `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
