"""Create, attach to and remove a daemon's POSIX shared-memory segment."""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import sys
import time
from typing import Final

import posix_ipc

from ngramd.shm.errors import DaemonError, NotRunningError
from ngramd.shm.layout import MAGIC, SUPERVISOR_LOCK_BYTE, WIRE_VERSION, Control, Geometry, Header
from ngramd.shm.limits import WORKERS_MAX
from ngramd.shm.locks import ByteLocks

DEFAULT_NAME: Final = "default"
START_TIMEOUT_S: Final = 180.0  # A first start compiles, perhaps on a busy machine.
POLL_S: Final = 0.01

_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_CREATE_ATTEMPTS: Final = 5
_MADV_POPULATE_WRITE: Final = 23  # Linux 5.14; Python's mmap has no name for it.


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
        locks = _claim_name(name)
        try:
            _set_access(locks.fileno(), group_id)
            size = Geometry.for_workers(workers).segment_bytes
            segment = cls(name, locks, _map(name, locks, reserve_bytes=size), workers)
        except BaseException:
            posix_ipc.unlink_shared_memory(_file_name(name))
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
        locks = ByteLocks(_open(name))
        deadline = time.monotonic() + timeout_s
        try:
            while locks.is_held_elsewhere(SUPERVISOR_LOCK_BYTE):
                if locks.stat().st_size >= ctypes.sizeof(Header):
                    memory = _map(name, locks)
                    header = Header.from_buffer_copy(memory)
                    if header.magic:
                        _check_header(name, header)
                        size = Geometry.for_workers(header.workers).segment_bytes
                        if len(memory) == size and (header.ready or not ready):
                            return cls(name, locks, memory, header.workers)
                if time.monotonic() >= deadline:
                    raise DaemonError(f"daemon {name!r} is not ready after {timeout_s:g} s")
                time.sleep(POLL_S)
            raise _not_running(name)
        except BaseException:
            locks.close()
            raise

    @property
    def address(self) -> int:
        return ctypes.addressof(self.control)

    def check_trust(self) -> None:
        """For a client: whoever made the segment will see its tokens."""
        found = self.locks.stat()
        is_shared_with_us = found.st_mode & 0o077 == 0o060 and found.st_gid in _own_groups()
        if found.st_uid not in (0, os.geteuid()) and not is_shared_with_us:
            raise _foreign(self.name, found.st_uid)

    def is_supervised(self) -> bool:
        return self.locks.is_held_elsewhere(SUPERVISOR_LOCK_BYTE)

    def prefault(self) -> None:
        """Take the page faults now, and not one by one in the first steps."""
        with contextlib.suppress(OSError):
            self.memory.madvise(_MADV_POPULATE_WRITE)

    def unlink(self) -> None:
        """Only the supervisor may call."""
        _unlink(self.name, self.locks)

    def close(self) -> None:
        self.locks.close()


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a daemon's name must be a string, not {type(name).__name__}")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name[:120]!a} is not a daemon's name: use up to 100 letters, digits, '.', '_' "
            "and '-', starting with a letter or digit"
        )


def remove_if_dead(name: str) -> bool:
    """Remove what a killed daemon left under `name`. False if a live one has the name."""
    try:
        locks = ByteLocks(_open(name))
    except NotRunningError:
        return True
    with contextlib.closing(locks):
        if locks.is_held_elsewhere(SUPERVISOR_LOCK_BYTE):
            return False
        if locks.stat().st_uid != os.geteuid():
            raise _foreign(name, locks.stat().st_uid)
        if not locks.try_lock(SUPERVISOR_LOCK_BYTE):
            return False
        _unlink(name, locks)
        return True


def remove_when_dead(name: str) -> None:
    """Wait for as long as the daemon lives, and then remove what it left."""
    with contextlib.closing(ByteLocks(_open(name))) as locks:
        locks.await_lock(SUPERVISOR_LOCK_BYTE)
        _unlink(name, locks)


def _claim_name(name: str) -> ByteLocks:
    for _ in range(_CREATE_ATTEMPTS):
        try:
            locks = ByteLocks(_open(name, posix_ipc.O_CREX))
        except posix_ipc.ExistentialError:
            if remove_if_dead(name):
                continue
            break
        # Until we lock it, a rival can take the new file for a dead daemon's and remove it.
        if locks.try_lock(SUPERVISOR_LOCK_BYTE) and locks.stat().st_nlink:
            return locks
        locks.close()
    raise DaemonError(
        f"a daemon named {name!r} is already running. "
        f"Stop it with `ngramd stop --name {name}`, or choose another name."
    )


def _unlink(name: str, locks: ByteLocks) -> None:
    if locks.stat().st_nlink:  # Otherwise the name may be a newer daemon's by now.
        posix_ipc.unlink_shared_memory(_file_name(name))


def _file_name(name: str) -> str:
    return f"/ngramd-{name}"


def _open(name: str, flags: int = 0) -> int:
    check_name(name)
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise DaemonError(
            f"ngramd needs Linux on x86-64 or aarch64, not {sys.platform} on {platform.machine()}"
        )
    try:
        # No size: posix_ipc would truncate the file to it.
        return int(posix_ipc.SharedMemory(_file_name(name), flags, mode=0o600).fd)
    except posix_ipc.ExistentialError:
        if flags:
            raise
        raise _not_running(name) from None
    except posix_ipc.PermissionsError:
        raise DaemonError(
            f"no permission to open /dev/shm{_file_name(name)}, which is another user's. Run as "
            "that user, join the daemon's --group, or choose another name."
        ) from None
    except (OSError, ValueError) as error:  # Such as a link or a folder under the name.
        raise DaemonError(f"cannot open /dev/shm{_file_name(name)}: {error}") from None


def _set_access(fd: int, group_id: int | None) -> None:
    try:
        os.fchown(fd, -1, -1 if group_id is None else group_id)
    except PermissionError:
        raise DaemonError(f"cannot share the segment: not a member of group {group_id}") from None
    os.fchmod(fd, 0o600 if group_id is None else 0o660)  # Whatever the umask is.


def _own_groups() -> list[int]:
    return [os.getegid(), *os.getgroups()]


def _map(name: str, locks: ByteLocks, reserve_bytes: int = 0) -> mmap.mmap:
    fd = _open(name)
    try:
        if not os.path.samestat(os.fstat(fd), locks.stat()):
            raise _not_running(name)
        if reserve_bytes:
            _reserve(fd, reserve_bytes)
        return mmap.mmap(fd, 0)
    finally:
        os.close(fd)


def _reserve(fd: int, size_bytes: int) -> None:
    """Unlike ftruncate, this fails now on a full /dev/shm, and not later with SIGBUS."""
    try:
        os.posix_fallocate(fd, 0, size_bytes)
    except OSError as error:
        space = os.fstatvfs(fd)
        raise DaemonError(
            f"cannot reserve the segment in /dev/shm ({error.strerror}): it needs "
            f"{size_bytes} bytes, and {space.f_bavail * space.f_frsize} are free"
        ) from None


def _check_header(name: str, header: Header) -> None:
    if header.magic == MAGIC and header.wire_version != WIRE_VERSION:
        raise DaemonError(
            f"daemon {name!r} uses wire version {header.wire_version} and this program uses "
            f"{WIRE_VERSION}. Install one ngramd release for both, and restart them."
        )
    if header.magic != MAGIC or not 1 <= header.workers <= WORKERS_MAX:
        raise DaemonError(f"/dev/shm{_file_name(name)} is damaged, or is not ngramd's")


def _foreign(name: str, owner: int) -> DaemonError:
    return DaemonError(
        f"/dev/shm{_file_name(name)} belongs to another user (uid {owner}), and is not shared with "
        "this one through --group. Remove it, or choose another name."
    )


def _not_running(name: str) -> NotRunningError:
    return NotRunningError(
        f"no daemon named {name!r} is running. Start one with `ngramd start --name {name}`."
    )
