"""Find the engines that an upgrade has left behind, which cannot tell a new daemon so."""

import contextlib
import ctypes
import os
from pathlib import Path

from ngramd.shm.segment.file import path_of
from ngramd.shm.wire.layout import MAGIC, WIRE_VERSION, Header


def describe_strays(name: str) -> list[str]:
    """They hold an earlier daemon's segment. We see only our own user's, in our own container."""
    former, pids = f"{path_of(name).resolve()} (deleted)", dict[int, set[int]]()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            for path in (process / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(path) == former:
                        with path.open("rb") as file:
                            header = Header.from_buffer_copy(file.read(ctypes.sizeof(Header)))
                        if header.magic == MAGIC and header.wire_version != WIRE_VERSION:
                            pids.setdefault(header.wire_version, set()).add(int(process.name))
    return [
        f"the engine(s) with pid {', '.join(map(str, sorted(found)))} use wire version {version} "
        f"and this daemon uses {WIRE_VERSION}. They serve without drafts until they are upgraded."
        for version, found in pids.items()
    ]
