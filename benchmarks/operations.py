"""Measure recovery from faults, idle cost, degenerate text and the arrival of long prompts."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final, NamedTuple

import click
import numpy as np
import psutil

from benchmarks.common import await_indexing, print_heading, print_row
from ngramd.shm import Client, DraftOptions
from ngramd.shm.config import DaemonConfig
from ngramd.shm.control import read_status
from ngramd.shm.launch import end, launch
from ngramd.shm.limits import DEFAULT_DEADLINE_MS
from ngramd.shm.segment import Segment

CONFIG: Final = DaemonConfig(f"benchmark-{os.getpid()}", workers=8, owner_pid=os.getpid())
OPTIONS: Final = DraftOptions(prompt_lookup_min=5, prompt_lookup_max=15)
CPU_WINDOW_S: Final = 5.0


class Figure(NamedTuple):
    title: str
    value: float
    limit: float


class Batch:
    """Requests that always have a draft, so that an empty one is a lost one."""

    def __init__(self, client: Client, size: int) -> None:
        self._client = client
        self.requests = [client.open(list(range(100)) * 20, OPTIONS) for _ in range(size)]
        self.longest_step_s = 0.0

    def step(self) -> bool:
        """Return whether every draft came."""
        began_s = time.perf_counter()
        drafts = self._client.propose(self.requests, [[]] * len(self.requests), 8)
        self.longest_step_s = max(self.longest_step_s, time.perf_counter() - began_s)
        return bool(drafts.lengths.all())

    def seconds_until_whole(self) -> float:
        began_s = time.perf_counter()
        while not self.step():
            time.sleep(0.005)
        return time.perf_counter() - began_s


@contextlib.contextmanager
def running_daemon() -> Iterator[None]:
    supervisor = launch(CONFIG)
    try:
        yield
    finally:
        end(supervisor, CONFIG.name)


def workers() -> list[psutil.Process]:
    return [psutil.Process(worker.pid) for worker in read_status(CONFIG.name).workers]


def measure_recovery() -> Iterator[Figure]:
    with running_daemon(), Client.connect(CONFIG.name) as client:
        batch = Batch(client, 512)
        for title, fault, limit_s in (
            ("killed", signal.SIGKILL, 2),
            ("frozen", signal.SIGSTOP, 10),
        ):
            batch.seconds_until_whole()
            for worker in workers():
                worker.send_signal(fault)
            time.sleep(0.001)
            yield Figure(
                f"s to full drafts, all workers {title}", batch.seconds_until_whole(), limit_s
            )
        os.kill(read_status(CONFIG.name).pid, signal.SIGKILL)
        while batch.step():
            pass
        began_s = time.perf_counter()
        with running_daemon():
            batch.seconds_until_whole()
            title = "s to full drafts from a new start, supervisor killed"
            yield Figure(title, time.perf_counter() - began_s, 5)


def workers_cpu_percent(tick: Callable[[], object], period_s: float) -> float:
    def used_ns() -> int:  # The scheduler's own count: psutil's moves in steps of 10 ms.
        paths = (Path(f"/proc/{worker.pid}/schedstat") for worker in workers())
        return sum(int(path.read_text().split()[0]) for path in paths)

    before_ns, began_s = used_ns(), time.perf_counter()
    while time.perf_counter() < began_s + CPU_WINDOW_S:
        time.sleep(period_s)
        tick()
    return (used_ns() - before_ns) / 1e7 / (time.perf_counter() - began_s)


def measure_cpu(client: Client) -> Iterator[Figure]:
    batch = Batch(client, 8)
    batch.seconds_until_whole()
    yield Figure("% of a core, 8 idle workers", workers_cpu_percent(lambda: None, 1), 1)
    yield Figure("% of a core, a step every 20 ms", workers_cpu_percent(batch.step, 0.02), 15)


def measure_degenerate_text(client: Client) -> Iterator[Figure]:
    segment = Segment.attach(CONFIG.name)

    def step_ns(period: int, length: int, tie: str) -> float:
        text = np.arange(length + 400) % period
        requests = [client.open(text[:length], DraftOptions(tie=tie)) for _ in range(8)]
        await_indexing(client, segment, requests)
        times_ns = []
        for start in range(length, len(text), 2):
            new_tokens = [text[start : start + 2].tolist()] * len(requests)
            began_ns = time.perf_counter_ns()
            client.propose(requests, new_tokens, 8)
            times_ns.append(time.perf_counter_ns() - began_ns)
        for request in requests:
            client.finish(request)
        return float(np.median(times_ns))

    def growth(period: int, tie: str) -> float:
        ratios = [step_ns(period, 200_000, tie) / step_ns(period, 2000, tie) for _ in range(5)]
        return float(np.median(ratios))

    worst = max(growth(period, tie) for period in (1, 2, 3, 7) for tie in ("earliest", "latest"))
    yield Figure("step time at 200,000 tokens over that at 2,000, periods of 1 to 7", worst, 3)


def measure_long_prompt(client: Client) -> Iterator[Figure]:
    batch = Batch(client, 32)
    batch.seconds_until_whole()
    batch.longest_step_s = 0
    rng = np.random.default_rng(0)
    lost = 0
    for _ in range(20):
        request = client.open(rng.integers(50_000, size=128 * 1024), OPTIONS)
        lost += sum(not batch.step() for _ in range(500))
        client.finish(request)
    title = "while 128k-token prompts arrive on the same worker"
    yield Figure(
        f"ms in the longest step {title}", batch.longest_step_s * 1000, DEFAULT_DEADLINE_MS
    )
    yield Figure(f"steps of 10,000 that lost a draft {title}", lost, 0)


def measure_all() -> Iterator[Figure]:
    yield from measure_recovery()
    with running_daemon():
        for measure in (measure_cpu, measure_degenerate_text, measure_long_prompt):
            with Client.connect(CONFIG.name) as client:
                yield from measure(client)


@click.command(help=__doc__)
def main() -> None:
    figures = list(measure_all())
    print_heading("", "measured", "limit")
    for title, value, limit in figures:
        print_row(title, f"{value:.2g}", f"{limit:g}")
    if missed := sum(figure.value > figure.limit for figure in figures):
        raise click.ClickException(f"{missed} figure(s) are past their limits")


if __name__ == "__main__":
    main()
