"""Put shared memory into huge pages, which Linux does not do by default.

With the corpus in huge pages, a paced `suffix` step (benchmarks/latency/suffix_step.py) is 7 to 9%
faster at 1 to 256 requests.
"""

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
    """An anonymous mapping that forked processes share, aligned to a huge page."""

    def __init__(self, size_bytes: int) -> None:
        # Python cannot choose an address. So it maps a larger range, and libc remaps a part of it.
        self._outer = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_SHARED)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._outer))
        # The offset is never 0, since a vector load may begin just before the memory.
        self._offset = HUGE_PAGE_BYTES - start % HUGE_PAGE_BYTES
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
        if _libc.mmap(start + self._offset, size_bytes, access, flags | MAP_FIXED, -1, 0) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._outer.madvise(mmap.MADV_DONTDUMP)
        with contextlib.suppress(OSError):
            self._outer.madvise(mmap.MADV_HUGEPAGE)
        self.memory = memoryview(self._outer)[self._offset : self._offset + size_bytes]
        self._gathered_bytes = 0

    def gather_page(self) -> bool:
        """Collapse the next 2 MiB into a huge page, if Linux can. Return False if none is left."""
        if self._gathered_bytes + HUGE_PAGE_BYTES > len(self.memory):
            return False
        start = self._offset + self._gathered_bytes
        self._gathered_bytes += HUGE_PAGE_BYTES
        with contextlib.suppress(OSError):
            # Linux collapses a range only if at least one of its pages is present.
            self._outer.madvise(MADV_POPULATE_WRITE, start, mmap.PAGESIZE)
            self._outer.madvise(MADV_COLLAPSE, start, HUGE_PAGE_BYTES)
        return True
