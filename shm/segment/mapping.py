"""A daemon's POSIX shared-memory segment, as one process has it mapped."""

import ctypes
import math
import mmap
import os
import time
from typing import Final

from ngramd.shm.errors import DaemonError, MismatchError, NotReadyError
from ngramd.shm.limits import WORKERS_MAX
from ngramd.shm.native.linux import FUTEX_WAKE, MADV_POPULATE_WRITE, SYS_FUTEX, open_memory_file
from ngramd.shm.segment import file as segment_file
from ngramd.shm.segment.locks import ByteLocks
from ngramd.shm.wire.layout import (
    MAGIC,
    SUPERVISOR_LOCK_BYTE,
    WAKEUPS_OFFSET,
    WIRE_VERSION,
    Control,
    Geometry,
    Header,
)

DEFAULT_NAME: Final = "default"
START_SILENCE_S_MAX: Final = 180.0  # A start may take any time, but not pause for this long.
POLL_S: Final = 0.01


class Watchdog:
    """Tells a daemon that is slow, as when it compiles on a busy host, from one that is stuck."""

    def __init__(self, name: str, doing: str, silence_s_max: float) -> None:
        self._complaint = (
            f"daemon {name!r} has made no progress in {doing} for {silence_s_max:g} s. "
            "If it is frozen, kill it."
        )
        self._silence_s_max = silence_s_max
        self._progress = 0
        self._since_s = time.monotonic()

    @classmethod
    def of_start(cls, name: str) -> "Watchdog":
        return cls(name, "starting", START_SILENCE_S_MAX)

    def check(self, progress: int) -> None:
        """Raise `DaemonError` if the daemon is stuck. Pass `Header.progress`, or 0 if unknown."""
        if progress != self._progress:
            self._progress, self._since_s = progress, time.monotonic()
        if time.monotonic() - self._since_s > self._silence_s_max:
            raise DaemonError(self._complaint)


class Segment:
    """One process's mapping of a segment, and its locks on it."""

    def __init__(self, name: str, locks: ByteLocks, memory: mmap.mmap, workers: int) -> None:
        self.name = name
        self.locks = locks
        self.workers = workers  # We keep a copy, because others can write to the header.
        self.geometry = Geometry.for_workers(workers)
        self.memory = memory  # Only its last reference unmaps it, so never while it is in use.
        self.control = Control.from_buffer(memory)
        self.is_vacant = False

    @classmethod
    def create(cls, name: str, workers: int, group_id: int | None = None) -> "Segment":
        """Create the segment of `name` and become its supervisor, replacing a dead one."""
        locks = segment_file.claim_name(name)
        try:
            segment_file.set_access(locks.fileno(), group_id)
            size = Geometry.for_workers(workers).segment_bytes
            memory = segment_file.map_file(name, locks, reserve_bytes=size)
            segment = cls(name, locks, memory, workers)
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
    def attach(cls, name: str, *, ready: bool = True, timeout_s: float = math.inf) -> "Segment":
        """Map a live daemon's segment. With `ready`, first wait until the daemon is ready."""
        locks = ByteLocks(segment_file.open_file(name))
        watchdog, header, deadline = Watchdog.of_start(name), Header(), time.monotonic() + timeout_s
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
                    raise NotReadyError(f"daemon {name!r} is not ready after {timeout_s:g} s")
                watchdog.check(header.progress)
                time.sleep(POLL_S)
            raise segment_file.not_running(name)
        except BaseException:
            locks.close()
            raise

    @classmethod
    def vacant(cls, name: str) -> "Segment":
        """Return a private segment with no daemon, on which a client waits for `name` to start."""
        locks = ByteLocks(open_memory_file("ngramd-vacant"))
        os.ftruncate(locks.fileno(), Geometry.for_workers(1).segment_bytes)
        segment = cls(name, locks, mmap.mmap(locks.fileno(), 0), 1)
        segment.is_vacant = True
        return segment

    @property
    def address(self) -> int:
        return ctypes.addressof(self.control)

    def check_trust(self) -> None:
        segment_file.check_trust(self.name, self.locks)

    def is_supervised(self) -> bool:
        return self.locks.is_held_elsewhere(SUPERVISOR_LOCK_BYTE)

    def wake_worker(self, number: int) -> None:
        """Wake the worker if it is asleep. One that is about to sleep misses this."""
        word = ctypes.addressof(self.control.workers[number].doorbell) + WAKEUPS_OFFSET
        ctypes.CDLL(None).syscall(SYS_FUTEX, ctypes.c_void_p(word), FUTEX_WAKE, 1)

    def prefault(self) -> None:
        """Take the page faults now, and not one by one in the first steps."""
        # Unlike `mmap.madvise`, this releases the GIL. An older kernel refuses, which is harmless.
        start, size = ctypes.c_void_p(self.address), ctypes.c_size_t(len(self.memory))
        ctypes.CDLL(None).madvise(start, size, MADV_POPULATE_WRITE)

    def unlink(self) -> None:
        """Remove the segment's file. Only the supervisor may call."""
        segment_file.unlink(self.name, self.locks)

    def close(self) -> None:
        self.locks.close()


def mismatch(difference: str) -> MismatchError:
    return MismatchError(f"{difference}. Install one ngramd release for both, and restart them.")


def _check_header(name: str, header: Header) -> None:
    if header.magic == MAGIC and header.wire_version != WIRE_VERSION:
        raise mismatch(
            f"daemon {name!r} uses wire version {header.wire_version} and this program uses "
            f"{WIRE_VERSION}"
        )
    if header.magic != MAGIC or not 1 <= header.workers <= WORKERS_MAX:
        raise DaemonError(f"{segment_file.path_of(name)} is damaged, or is not ngramd's")
