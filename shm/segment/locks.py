"""Tell who is alive: each process locks one byte of the segment, which Linux frees on death."""

import fcntl
import os
import struct
import weakref
from typing import Final

_FLOCK: Final = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

_instances: "weakref.WeakSet[ByteLocks]" = weakref.WeakSet()


class ByteLocks:
    """Open-file-description locks, through a descriptor of their own.

    A mapping or a forked child would keep the description, and so the locks, alive after its
    owner died. So the descriptor is never mapped, and children close it.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._close = weakref.finalize(self, os.close, fd)
        self._close.atexit = False  # The locks must last until the process has really ended.
        _instances.add(self)

    def try_lock(self, byte: int) -> bool:
        try:
            fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, _flock(fcntl.F_WRLCK, byte))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def await_lock(self, byte: int) -> None:
        fcntl.fcntl(self._fd, fcntl.F_OFD_SETLKW, _flock(fcntl.F_WRLCK, byte))

    def unlock(self, byte: int) -> None:
        fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, _flock(fcntl.F_UNLCK, byte))

    def is_held_elsewhere(self, byte: int) -> bool:
        found = fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, _flock(fcntl.F_WRLCK, byte))
        return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)

    def fileno(self) -> int:
        return self._fd

    def stat(self) -> os.stat_result:
        return os.fstat(self._fd)

    def close(self) -> None:
        self._close()
        self._fd = -1


def _flock(kind: int, byte: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0)


def _close_inherited() -> None:
    for locks in list(_instances):
        locks.close()


os.register_at_fork(after_in_child=_close_inherited)
