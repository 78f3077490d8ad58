"""Measure recovery from faults, start-up, idle cost, degenerate text and long prompts."""

import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import Final

import click
import numpy as np
import psutil

from benchmarks.support.common import (
    DAEMON_NAME,
    Figure,
    await_indexing,
    report,
    running_daemon,
    workers_cpu_ns,
)
from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.control import read_status
from ngramd.shm.limits import DEFAULT_DEADLINE_MS
from ngramd.shm.segment.mapping import Segment

WORKERS: Final = 8
OPTIONS: Final = DraftOptions(prompt_lookup_min=5, prompt_lookup_max=15)
CPU_WINDOW_S: Final = 5.0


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


def own_processes(pids: Collection[int]) -> list[psutil.Process]:
    """A status can hold a pid of 0, which would stand for our whole process group."""
    return [child for child in psutil.Process().children(recursive=True) if child.pid in pids]


def measure_recovery() -> Iterator[Figure]:
    with running_daemon(WORKERS), Client.connect(DAEMON_NAME) as client:
        batch = Batch(client, 512)
        for title, fault, limit_s in (
            ("killed", signal.SIGKILL, 2),
            ("frozen", signal.SIGSTOP, 10),
        ):
            batch.seconds_until_whole()
            for worker in own_processes(
                [worker.pid for worker in read_status(DAEMON_NAME).workers]
            ):
                worker.send_signal(fault)
            time.sleep(0.001)
            yield Figure(
                f"s to full drafts, all workers {title}", batch.seconds_until_whole(), limit_s
            )
        (supervisor,) = own_processes([read_status(DAEMON_NAME).pid])
        supervisor.kill()
        while batch.step():
            pass
        began_s = time.perf_counter()
        with running_daemon(WORKERS):
            batch.seconds_until_whole()
            title = "s to full drafts from a new start, supervisor killed"
            yield Figure(title, time.perf_counter() - began_s, 5)


def workers_cpu_percent(tick: Callable[[], object], period_s: float) -> float:
    before_ns, began_s = workers_cpu_ns(DAEMON_NAME), time.perf_counter()
    while time.perf_counter() < began_s + CPU_WINDOW_S:
        time.sleep(period_s)
        tick()
    return (workers_cpu_ns(DAEMON_NAME) - before_ns) / 1e7 / (time.perf_counter() - began_s)


def measure_cpu(client: Client) -> Iterator[Figure]:
    batch = Batch(client, 8)
    batch.seconds_until_whole()
    yield Figure("% of a core, 8 idle workers", workers_cpu_percent(lambda: None, 1), 1)
    yield Figure("% of a core, a step every 20 ms", workers_cpu_percent(batch.step, 0.02), 15)


def measure_degenerate_text(client: Client) -> Iterator[Figure]:
    segment = Segment.attach(DAEMON_NAME)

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


def measure_start() -> Iterator[Figure]:
    """Whole commands, with compiled code in the cache."""

    def seconds_for(*arguments: str) -> float:
        began_s = time.perf_counter()
        command = [sys.executable, "-m", "ngramd.cli", *arguments, "--name", DAEMON_NAME]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began_s

    starts_s, statuses_s = [], []
    for _ in range(5):
        starts_s.append(seconds_for("start", "--detach", "--workers", str(WORKERS)))
        try:
            statuses_s.append(seconds_for("status"))
        finally:
            seconds_for("stop")
    yield Figure("s for `ngramd start --detach`", float(np.median(starts_s)), 2)
    yield Figure("s for `ngramd status`", float(np.median(statuses_s)), 0.3)


def measure_all() -> Iterator[Figure]:
    yield from measure_recovery()
    yield from measure_start()
    with running_daemon(WORKERS):
        for measure in (measure_cpu, measure_degenerate_text, measure_long_prompt):
            # With a deadline, a slow step would count as a quick one with no drafts.
            deadline_ms = None if measure is measure_degenerate_text else DEFAULT_DEADLINE_MS
            with Client.connect(DAEMON_NAME, deadline_ms) as client:
                yield from measure(client)


@click.command(help=__doc__)
def main() -> None:
    report(list(measure_all()))


if __name__ == "__main__":
    main()
