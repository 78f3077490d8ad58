"""A small real file system, which a test can fill or make read-only. It needs root."""

import contextlib

from tests.support.processes import run


class Disk:
    def __init__(self, path):
        self.path, self.is_broken = path, False
        self.state_dir = path / "state"

    def fill(self, room_bytes=0):
        with contextlib.suppress(OSError), open(self.path / "filler", "ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        size_bytes = (self.path / "filler").stat().st_size
        with open(self.path / "filler", "ab") as file:
            file.truncate(size_bytes - room_bytes)
        self.is_broken = True

    def make_read_only(self):
        """Return whether that could be done, which it cannot while a file is being written."""
        self.is_broken = True
        return run("mount", "-o", "remount,ro", self.path, check=False).returncode == 0

    def repair(self):
        run("mount", "-o", "remount,rw", self.path)
        (self.path / "filler").unlink(missing_ok=True)
        self.is_broken = False


@contextlib.contextmanager
def mounted_disk(path):
    path.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", path)
    try:
        yield Disk(path)
    finally:
        run("umount", "--lazy", path)
