"""Find the daemons that run on this host."""

import contextlib
import os
from typing import Final

from ngramd.shm.errors import NotRunningError
from ngramd.shm.segment.file import is_trusted, list_names, open_file
from ngramd.shm.segment.locks import ByteLocks
from ngramd.shm.wire.layout import MAGIC, SUPERVISOR_LOCK_BYTE

_MAGIC_BYTES: Final = 8  # In every wire version, the first word of the segment.


def find_daemons() -> list[str]:
    """Return the sorted names of the running daemons that this user can command.

    Those are the user's own, private ones included, and any that are shared through a group. Root
    finds all. Daemons that are starting, hung or of another wire version count too.
    """
    return [name for name in list_names() if _is_running(name)]


def _is_running(name: str) -> bool:
    try:
        locks = ByteLocks(open_file(name))
    except NotRunningError:  # It has just ended.
        return False
    with contextlib.closing(locks):
        magic = int.from_bytes(os.pread(locks.fileno(), _MAGIC_BYTES, 0), "little")
        return (
            magic in (MAGIC, 0)  # A daemon takes its lock first, and then writes its header.
            and locks.is_held_elsewhere(SUPERVISOR_LOCK_BYTE)
            and (os.geteuid() == 0 or is_trusted(locks))
        )
