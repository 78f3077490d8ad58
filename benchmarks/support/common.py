"""What the benchmarks share: real tokenized text, daemons, and tables."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from ngramd.cli.logs.traces import read_trace
from ngramd.shm import Client
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.launch import launch, terminate
from ngramd.shm.segment.mapping import Segment

DAEMON_NAME: Final = f"benchmark-{os.getpid()}"

traces_argument: Final = click.argument(
    "traces", type=click.Path(exists=True, file_okay=False, path_type=Path)
)


class Figure(NamedTuple):
    title: str
    value: float
    highest: float = math.inf
    lowest: float = -math.inf

    @property
    def target(self) -> str:
        if math.isfinite(self.highest):
            return f"at most {self.highest:g}"
        return f"at least {self.lowest:g}" if math.isfinite(self.lowest) else ""


@contextlib.contextmanager
def running_daemon(workers: int, **settings: Any) -> Iterator[str]:
    """Yield DAEMON_NAME."""
    config = DaemonConfig(DAEMON_NAME, workers, owner_pid=os.getpid(), **settings)
    supervisor = launch(config)
    try:
        yield config.name
    finally:
        terminate(supervisor, config.name)


def workers_cpu_ns(name: str) -> int:
    """The scheduler's own count: psutil's moves in steps of 10 ms."""
    paths = (Path(f"/proc/{worker.pid}/schedstat") for worker in read_status(name).workers)
    return sum(int(path.read_text().split()[0]) for path in paths)


def load_text(traces: Path) -> NDArray[np.int32]:
    """Every conversation of every trace in the folder, once each and end to end."""
    parts: list[NDArray[np.int32]] = []
    for path in sorted(traces.glob("*.jsonl")):
        # A conversation's last request holds all of it, and its requests share their first part.
        last_requests = {id(request.prompt_parts[0]): request for request in read_trace(path)}
        for request in last_requests.values():
            parts += [request.prompt, np.array(request.response, np.int32)]
    if not parts:
        raise click.UsageError(f"{traces} holds no .jsonl trace")
    return np.concatenate(parts)


def cut_windows(
    text: NDArray[np.int32], count: int, length: int, rng: np.random.Generator
) -> NDArray[np.int32]:
    if len(text) <= length:
        raise click.UsageError(f"the traces hold {len(text)} tokens, and {length} are needed")
    starts = rng.integers(len(text) - length, size=count)
    return np.stack([text[start : start + length] for start in starts])


def await_indexing(client: Client, segment: Segment, requests: list[int]) -> None:
    """Return once the workers hold and have indexed all of these histories."""
    client.propose(requests, [[]] * len(requests), 0)
    wait_for_indexers(segment)


def wait_for_indexers(segment: Segment, pause_s: float = 0.0002) -> None:
    counters = [worker_slot.counters for worker_slot in segment.control.workers[: segment.workers]]
    while any(counter.unindexed_requests for counter in counters):
        time.sleep(pause_s) if pause_s else os.sched_yield()


def report(figures: Sequence[Figure]) -> None:
    """Print them, and fail if one misses its target."""
    print_heading("", "measured", "target")
    for figure in figures:
        print_row(figure.title, f"{figure.value:.4g}", figure.target)
    if missed := sum(not one.lowest <= one.value <= one.highest for one in figures):
        raise click.ClickException(f"{missed} figure(s) missed the target")


def print_heading(*headings: str) -> None:
    print_row(*headings)
    print_row(*["---"] * len(headings))


def print_row(*cells: object) -> None:
    click.echo(f"| {' | '.join(map(str, cells))} |")
