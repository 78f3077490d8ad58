"""A daemon's POSIX shared-memory segment, as one process has it mapped."""

import contextlib
import ctypes
import mmap
import os
import time
from typing import Final

from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import WORKERS_MAX
from ngramd.shm.native.linux import MADV_POPULATE_WRITE
from ngramd.shm.segment import file as segment_file
from ngramd.shm.segment.locks import ByteLocks
from ngramd.shm.wire.layout import (
    MAGIC,
    SUPERVISOR_LOCK_BYTE,
    WIRE_VERSION,
    Control,
    Geometry,
    Header,
)

DEFAULT_NAME: Final = "default"
START_TIMEOUT_S: Final = 180.0  # A first start compiles, perhaps on a busy machine.
POLL_S: Final = 0.01


class Segment:
    """One process's mapping of a segment, and its locks on it."""

    def __init__(self, name: str, locks: ByteLocks, memory: mmap.mmap, workers: int) -> None:
        self.name = name
        self.locks = locks
        self.workers = workers  # Not read from the header again: others can write there.
        self.geometry = Geometry.for_workers(workers)
        self.memory = memory  # Unmapped with the last reference to it, so never while in use.
        self.control = Control.from_buffer(memory)

    @classmethod
    def create(cls, name: str, workers: int, group_id: int | None = None) -> "Segment":
        """Become the supervisor of `name`, in place of a dead one if need be."""
        locks = segment_file.claim_name(name)
        try:
            segment_file.set_access(locks.fileno(), group_id)
            size = Geometry.for_workers(workers).segment_bytes
            segment = cls(
                name, locks, segment_file.map_file(name, locks, reserve_bytes=size), workers
            )
        except BaseException:
            segment_file.unlink(name, locks)
            locks.close()
            raise
        header = segment.control.header
        header.wire_version = WIRE_VERSION
        header.pid = os.getpid()
        header.workers = workers
        header.started_unix_s = int(time.time())
        header.magic = MAGIC
        return segment

    @classmethod
    def attach(cls, name: str, timeout_s: float = START_TIMEOUT_S, ready: bool = True) -> "Segment":
        """Map a live daemon's segment, waiting for a starting one to be ready if `ready`."""
        locks = ByteLocks(segment_file.open_file(name))
        deadline = time.monotonic() + timeout_s
        try:
            while locks.is_held_elsewhere(SUPERVISOR_LOCK_BYTE):
                if locks.stat().st_size >= ctypes.sizeof(Header):
                    memory = segment_file.map_file(name, locks)
                    header = Header.from_buffer_copy(memory)
                    if header.magic:
                        _check_header(name, header)
                        size = Geometry.for_workers(header.workers).segment_bytes
                        if len(memory) == size and (header.ready or not ready):
                            return cls(name, locks, memory, header.workers)
                if time.monotonic() >= deadline:
                    raise DaemonError(f"daemon {name!r} is not ready after {timeout_s:g} s")
                time.sleep(POLL_S)
            raise segment_file.not_running(name)
        except BaseException:
            locks.close()
            raise

    @property
    def address(self) -> int:
        return ctypes.addressof(self.control)

    def check_trust(self) -> None:
        segment_file.check_trust(self.name, self.locks)

    def is_supervised(self) -> bool:
        return self.locks.is_held_elsewhere(SUPERVISOR_LOCK_BYTE)

    def prefault(self) -> None:
        """Take the page faults now, and not one by one in the first steps."""
        with contextlib.suppress(OSError):
            self.memory.madvise(MADV_POPULATE_WRITE)

    def unlink(self) -> None:
        """Only the supervisor may call."""
        segment_file.unlink(self.name, self.locks)

    def close(self) -> None:
        self.locks.close()


def _check_header(name: str, header: Header) -> None:
    if header.magic == MAGIC and header.wire_version != WIRE_VERSION:
        raise DaemonError(
            f"daemon {name!r} uses wire version {header.wire_version} and this program uses "
            f"{WIRE_VERSION}. Install one ngramd release for both, and restart them."
        )
    if header.magic != MAGIC or not 1 <= header.workers <= WORKERS_MAX:
        raise DaemonError(f"/dev/shm{segment_file.file_name(name)} is damaged, or is not ngramd's")
