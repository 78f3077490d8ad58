"""Name, create, open and remove a segment's file, and decide who may use it."""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import sys
from pathlib import Path
from typing import Final

from ngramd.shm.errors import DaemonError, NotRunningError
from ngramd.shm.segment.locks import ByteLocks
from ngramd.shm.wire.layout import SUPERVISOR_LOCK_BYTE

FOLDER_VARIABLE: Final = "NGRAMD_SHM_DIR"
_DEFAULT_FOLDER: Final = Path("/dev/shm")
_PREFIX: Final = "ngramd-"
_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_CREATE_ATTEMPTS: Final = 5
_TMPFS_MAGIC: Final = 0x01021994
_STATFS_WORDS: Final = 15  # The size of `struct statfs` on both supported machines.


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a daemon's name must be a string, not {type(name).__name__}")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name[:120]!a} is not a daemon's name: use up to 100 letters, digits, '.', '_' "
            "and '-', starting with a letter or digit"
        )


def remove_if_dead(name: str) -> bool:
    """Remove the segment that a killed daemon left. Return False if a live daemon has the name."""
    try:
        locks = ByteLocks(open_file(name))
    except NotRunningError:
        return True
    with contextlib.closing(locks):
        if locks.is_held_elsewhere(SUPERVISOR_LOCK_BYTE):
            return False
        if locks.stat().st_uid != os.geteuid():
            raise _foreign_owner(name, locks)
        if not locks.try_lock(SUPERVISOR_LOCK_BYTE):
            return False
        unlink(name, locks)
        return True


def remove_when_dead(name: str) -> None:
    """Wait until the daemon has ended, and then remove its segment."""
    with contextlib.closing(ByteLocks(open_file(name))) as locks:
        locks.await_lock(SUPERVISOR_LOCK_BYTE)
        unlink(name, locks)


def claim_name(name: str) -> ByteLocks:
    """Create the segment's file, replacing a dead daemon's, and take the supervisor's lock."""
    for _ in range(_CREATE_ATTEMPTS):
        try:
            locks = ByteLocks(open_file(name, create=True))
        except FileExistsError:
            if remove_if_dead(name):
                continue
            break
        # Until we lock it, another starting daemon can mistake the file for a stale one.
        if locks.try_lock(SUPERVISOR_LOCK_BYTE) and locks.stat().st_nlink:
            return locks
        locks.close()
    raise DaemonError(
        f"a daemon named {name!r} is already running. "
        f"Stop it with `ngramd stop --name {name}`, or choose another name."
    )


def unlink(name: str, locks: ByteLocks) -> None:
    if locks.stat().st_nlink:  # Otherwise the name may be a newer daemon's by now.
        path_of(name).unlink()


def find_folder() -> Path:
    """Return the folder of all segments, or raise `DaemonError` if the variable names a bad one."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise DaemonError(
            f"ngramd needs Linux on x86-64 or aarch64, not {sys.platform} on {platform.machine()}"
        )
    if not (given := os.environ.get(FOLDER_VARIABLE)):
        return _DEFAULT_FOLDER
    if not os.path.isabs(given):  # The daemon has another working directory than its parent.
        fault = "is not an absolute path"
    elif not os.path.isdir(given):
        fault = "is not a folder. Create or mount it first"
    elif not _is_tmpfs(given):
        fault = (
            "is not on a tmpfs, so requests' tokens would be written to a disk. Use a folder "
            "under /dev/shm, or in Kubernetes an emptyDir with `medium: Memory`"
        )
    else:
        return Path(given)
    raise DaemonError(f"{FOLDER_VARIABLE} is {given!a}, which {fault}")


def _is_tmpfs(folder: str) -> bool:
    found = (ctypes.c_long * _STATFS_WORDS)()  # `os.statvfs` leaves out the type, the first word.
    status = ctypes.CDLL(None).statfs(os.fsencode(folder), found)
    return bool(status == 0 and found[0] == _TMPFS_MAGIC)


def path_of(name: str) -> Path:
    return find_folder() / f"{_PREFIX}{name}"


def list_names() -> list[str]:
    """Return the sorted names of the segment files that this user can open, dead ones included."""
    with os.scandir(find_folder()) as entries:
        names = [
            entry.name.removeprefix(_PREFIX)
            for entry in entries
            if entry.name.startswith(_PREFIX)
            and entry.is_file(follow_symlinks=False)
            and os.access(entry, os.R_OK | os.W_OK, effective_ids=True)
        ]
    return sorted(filter(_NAME.fullmatch, names))


def open_file(name: str, *, create: bool = False) -> int:
    """Return a descriptor of the segment. With `create`, raise `FileExistsError` if it exists."""
    check_name(name)
    path = path_of(name)
    # Anyone may write to the folder, so a link under the name is never followed.
    flags = os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL if create else 0)
    try:
        return os.open(path, flags, 0o600)
    except FileExistsError:
        raise
    except OSError as error:
        if create:
            raise DaemonError(f"cannot create {path}: {error.strerror}") from None
        if isinstance(error, FileNotFoundError):
            raise not_running(name) from None
        if isinstance(error, PermissionError):
            raise DaemonError(
                f"no permission to open {path}, which is another user's. Run as that user, "
                "join the daemon's --group, or choose another name."
            ) from None
        raise DaemonError(f"cannot open {path}: {error.strerror}") from None


def set_access(fd: int, group_id: int | None) -> None:
    try:
        os.fchown(fd, -1, -1 if group_id is None else group_id)
    except PermissionError:
        raise DaemonError(f"cannot share the segment: not a member of group {group_id}") from None
    os.fchmod(fd, 0o600 if group_id is None else 0o660)  # The umask may have narrowed it.


def is_trusted(locks: ByteLocks) -> bool:
    """Return whether the segment is this user's, root's, or shared with this user's group."""
    found = locks.stat()
    own_groups = (os.getegid(), *os.getgroups())
    is_shared_with_us = found.st_mode & 0o077 == 0o060 and found.st_gid in own_groups
    return found.st_uid in (0, os.geteuid()) or is_shared_with_us


def check_trust(name: str, locks: ByteLocks) -> None:
    """Raise `DaemonError` unless a client may show its tokens to the segment's owner."""
    if not is_trusted(locks):
        raise _foreign_owner(name, locks)


def map_file(name: str, locks: ByteLocks, reserve_bytes: int = 0) -> mmap.mmap:
    """Map the file that `locks` has open, through a second descriptor. See `ByteLocks` for why."""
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
    """Allocate the file's pages, so that a full tmpfs fails now and not later with SIGBUS."""
    try:
        os.posix_fallocate(fd, 0, size_bytes)
    except OSError as error:
        space = os.fstatvfs(fd)
        raise DaemonError(
            f"cannot reserve the segment in {find_folder()} ({error.strerror}): it needs "
            f"{size_bytes} bytes, and {space.f_bavail * space.f_frsize} are free"
        ) from None


def _foreign_owner(name: str, locks: ByteLocks) -> DaemonError:
    return DaemonError(
        f"{path_of(name)} belongs to another user (uid {locks.stat().st_uid}), and is not shared "
        "with this one through --group. Remove it, or choose another name."
    )


def not_running(name: str) -> NotRunningError:
    return NotRunningError(
        f"no daemon named {name!r} is running. Start one with `ngramd start --name {name}`."
    )
