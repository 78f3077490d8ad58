"""How much of the host this process may use, within its affinity mask and its cgroups."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from ngramd.shm.errors import DaemonError

DEFAULT_WORKERS_MAX: Final = 8
DEFAULT_MEMORY_LIMIT_BYTES_MAX: Final = 8 << 30
PROCESSES_BYTES: Final = 256 << 20  # Python, numba and the compiled code, with no request open.


def default_workers(cpus: list[int] | None, root: Path = Path("/")) -> int:
    return min(DEFAULT_WORKERS_MAX, usable_cpus(cpus, root))


def usable_cpus(cpus: list[int] | None = None, root: Path = Path("/")) -> int:
    """Return how many of `cpus`, or else of the affinity mask, the cgroups' quotas allow.

    loky's and joblib's `cpu_count` would round a quota up, and read only the root cgroup's.
    """
    counts = [len(cpus or os.sched_getaffinity(0))]
    for folder in _cgroups("cpu", root):
        numbers = _read_numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(numbers) == 2:  # The quota and the period. With no quota, only the period.
            counts.append(max(1, numbers[0] // numbers[1]))
    return min(counts)


def default_memory_limit_bytes(corpus_bytes: int, root: Path = Path("/")) -> int:
    """Return at most half of what the corpus leaves, so that the OOM killer does not come first."""
    return min(DEFAULT_MEMORY_LIMIT_BYTES_MAX, (_usable_memory(root)[0] - corpus_bytes) // 2)


def check_memory(corpus_bytes: int, root: Path = Path("/")) -> None:
    """Refuse a corpus that cannot fit. It fills slowly, so the OOM kill would come much later."""
    usable_bytes, source = _usable_memory(root)
    if corpus_bytes + PROCESSES_BYTES > usable_bytes:
        raise DaemonError(
            f"a corpus of {corpus_bytes >> 20} MiB and {PROCESSES_BYTES >> 20} MiB for the "
            f"daemon's processes do not fit in {source} of {usable_bytes >> 20} MiB. "
            "Lower --corpus-size, or give the daemon more memory."
        )


def _usable_memory(root: Path) -> tuple[int, str]:
    """Return the lowest bound on this process's memory, in bytes, and what sets it."""
    bounds = [(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "the host's memory")]
    for folder in _cgroups("memory", root):
        limits = _read_numbers(folder, "memory.max", "memory.limit_in_bytes")
        bounds += [(limit, "the cgroup's memory limit") for limit in limits]
    return min(bounds)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's cgroups (v1 or v2), and their ancestors, whose limits also apply."""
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
    """Return the numbers in those files that exist, except "max" and -1, which mean no limit."""
    numbers: list[int] = []
    for file in files:
        with contextlib.suppress(OSError):
            numbers += [int(word) for word in (folder / file).read_text().split() if word.isdigit()]
    return numbers
