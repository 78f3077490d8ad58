"""How much of the host this process may use, within its affinity mask and its cgroups."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Final

DEFAULT_WORKERS_MAX: Final = 8
DEFAULT_MEMORY_LIMIT_BYTES_MAX: Final = 8 << 30


def default_workers(cpus: list[int] | None, root: Path = Path("/")) -> int:
    return min(DEFAULT_WORKERS_MAX, usable_cpus(cpus, root))


def usable_cpus(cpus: list[int] | None = None, root: Path = Path("/")) -> int:
    """How many it can keep busy, of `cpus` or else of its affinity mask."""
    counts = [len(cpus or os.sched_getaffinity(0))]
    for folder in _cgroups("cpu", root):
        numbers = _read_numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(numbers) == 2:  # The quota and the period. With no quota, only the period.
            counts.append(max(1, numbers[0] // numbers[1]))
    return min(counts)


def default_memory_limit_bytes(root: Path = Path("/")) -> int:
    """At most half of what there is, so that the limit comes before the kernel's killer."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory", root):
        sizes += _read_numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(DEFAULT_MEMORY_LIMIT_BYTES_MAX, min(sizes) // 2)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroups of either version, and their ancestors, whose limits bind too."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / group


def _read_numbers(folder: Path, *files: str) -> list[int]:
    """Skips missing files, and the "max" and -1 that mean no limit."""
    numbers: list[int] = []
    for file in files:
        with contextlib.suppress(OSError):
            numbers += [int(word) for word in (folder / file).read_text().split() if word.isdigit()]
    return numbers
