"""Shared memory in huge pages, which Linux by default does not give it."""

import contextlib
import ctypes
import mmap
import os
from typing import Final

from ngramd.shm.native.linux import MADV_COLLAPSE, MADV_POPULATE_WRITE, MAP_FIXED

HUGE_PAGE_BYTES: Final = 2 << 20

_libc: Final = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_long] * 6
_libc.mmap.restype = ctypes.c_long


class AlignedMapping:
    """Anonymous and shared with forked processes. It starts on a huge page's boundary."""

    def __init__(self, size_bytes: int) -> None:
        # Python cannot place a mapping. So it maps a larger one, and ours replaces part of that.
        self._room = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_SHARED)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._room))
        self._offset = -start % HUGE_PAGE_BYTES
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
        if _libc.mmap(start + self._offset, size_bytes, access, flags | MAP_FIXED, -1, 0) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._room.madvise(mmap.MADV_DONTDUMP)
        with contextlib.suppress(OSError):
            self._room.madvise(mmap.MADV_HUGEPAGE)
        self.memory = memoryview(self._room)[self._offset : self._offset + size_bytes]
        self._gathered_bytes = 0

    def gather_page(self) -> bool:
        """Make the next huge page out of small ones, if Linux can. False if none is left."""
        if self._gathered_bytes + HUGE_PAGE_BYTES > len(self.memory):
            return False
        start = self._offset + self._gathered_bytes
        self._gathered_bytes += HUGE_PAGE_BYTES
        with contextlib.suppress(OSError):
            self._room.madvise(MADV_POPULATE_WRITE, start, mmap.PAGESIZE)  # It needs one to start.
            self._room.madvise(MADV_COLLAPSE, start, HUGE_PAGE_BYTES)
        return True
