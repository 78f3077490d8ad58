"""The segment's file in /dev/shm: its name, who may have it, and its removal."""

import contextlib
import mmap
import os
import platform
import re
import sys
from typing import Final

import posix_ipc

from ngramd.shm.errors import DaemonError, NotRunningError
from ngramd.shm.segment.locks import ByteLocks
from ngramd.shm.wire.layout import SUPERVISOR_LOCK_BYTE

_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_CREATE_ATTEMPTS: Final = 5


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
        locks = ByteLocks(open_file(name))
    except NotRunningError:
        return True
    with contextlib.closing(locks):
        if locks.is_held_elsewhere(SUPERVISOR_LOCK_BYTE):
            return False
        if locks.stat().st_uid != os.geteuid():
            raise _foreign(name, locks.stat().st_uid)
        if not locks.try_lock(SUPERVISOR_LOCK_BYTE):
            return False
        unlink(name, locks)
        return True


def remove_when_dead(name: str) -> None:
    """Wait for as long as the daemon lives, and then remove what it left."""
    with contextlib.closing(ByteLocks(open_file(name))) as locks:
        locks.await_lock(SUPERVISOR_LOCK_BYTE)
        unlink(name, locks)


def claim_name(name: str) -> ByteLocks:
    for _ in range(_CREATE_ATTEMPTS):
        try:
            locks = ByteLocks(open_file(name, posix_ipc.O_CREX))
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


def unlink(name: str, locks: ByteLocks) -> None:
    if locks.stat().st_nlink:  # Otherwise the name may be a newer daemon's by now.
        posix_ipc.unlink_shared_memory(file_name(name))


def file_name(name: str) -> str:
    return f"/ngramd-{name}"


def open_file(name: str, flags: int = 0) -> int:
    check_name(name)
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise DaemonError(
            f"ngramd needs Linux on x86-64 or aarch64, not {sys.platform} on {platform.machine()}"
        )
    try:
        # No size: posix_ipc would truncate the file to it.
        return int(posix_ipc.SharedMemory(file_name(name), flags, mode=0o600).fd)
    except posix_ipc.ExistentialError:
        if flags:
            raise
        raise not_running(name) from None
    except posix_ipc.PermissionsError:
        raise DaemonError(
            f"no permission to open /dev/shm{file_name(name)}, which is another user's. Run as "
            "that user, join the daemon's --group, or choose another name."
        ) from None
    except (OSError, ValueError) as error:  # Such as a link or a folder under the name.
        raise DaemonError(f"cannot open /dev/shm{file_name(name)}: {error}") from None


def set_access(fd: int, group_id: int | None) -> None:
    try:
        os.fchown(fd, -1, -1 if group_id is None else group_id)
    except PermissionError:
        raise DaemonError(f"cannot share the segment: not a member of group {group_id}") from None
    os.fchmod(fd, 0o600 if group_id is None else 0o660)  # Whatever the umask is.


def check_trust(name: str, locks: ByteLocks) -> None:
    """For a client: whoever made the segment will see its tokens."""
    found = locks.stat()
    own_groups = (os.getegid(), *os.getgroups())
    is_shared_with_us = found.st_mode & 0o077 == 0o060 and found.st_gid in own_groups
    if found.st_uid not in (0, os.geteuid()) and not is_shared_with_us:
        raise _foreign(name, found.st_uid)


def map_file(name: str, locks: ByteLocks, reserve_bytes: int = 0) -> mmap.mmap:
    fd = open_file(name)
    try:
        if not os.path.samestat(os.fstat(fd), locks.stat()):
            raise not_running(name)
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


def _foreign(name: str, owner: int) -> DaemonError:
    return DaemonError(
        f"/dev/shm{file_name(name)} belongs to another user (uid {owner}), and is not shared with "
        "this one through --group. Remove it, or choose another name."
    )


def not_running(name: str) -> NotRunningError:
    return NotRunningError(
        f"no daemon named {name!r} is running. Start one with `ngramd start --name {name}`."
    )
