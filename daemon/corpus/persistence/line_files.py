"""Helpers for the line-oriented files that several of a daemon's processes append to."""

import os
from pathlib import Path

from ngramd.shm.native.linux import open_memory_file


def append_lines(path: Path, lines: bytes) -> None:
    """Append all of the lines durably, or raise `OSError` and leave the file as it was.

    A line that a crash has left unfinished is ended first. A new file has the mode 0600.
    """
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        size = os.fstat(fd).st_size
        if size and os.pread(fd, 1, size - 1) != b"\n":
            lines = b"\n" + lines
        try:
            while lines:
                lines = lines[os.write(fd, lines) :]
            os.fsync(fd)
        except OSError:
            os.ftruncate(fd, size)
            raise
    finally:
        os.close(fd)


def memory_file(name: str) -> Path:
    """Return the path of a new file in memory, which this process and its forks can open."""
    return Path(f"/proc/self/fd/{open_memory_file(name)}")
