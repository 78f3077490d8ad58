"""What short responses, a save, a listing and a forget cost, and what a quiet tenant keeps."""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Final

import click
import numpy as np
import psutil

from benchmarks.corpus.corpus_scale import Traffic
from benchmarks.support.common import Figure, report, running_daemon, traces_argument
from benchmarks.support.decoding import decode, tokens_per_step
from benchmarks.support.workloads import Workloads, load_workloads
from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.config import DEFAULT_CORPUS_BYTES
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.corpus import forget_namespace, list_namespace_info

SMALL_BYTES: Final = 16 << 20
BUSY_TOKENS: Final = 2_000_000
_BATCH: Final = 32


def measure_short_responses() -> Iterator[Figure]:
    options, rng = (
        DraftOptions(drafter="suffix", namespace="a@0123456789abcdef"),
        np.random.default_rng(0),
    )
    for length in (1, 3, 20):
        with (
            running_daemon(2, corpus_bytes=SMALL_BYTES) as name,
            Client.connect(name, None) as client,
        ):
            for _ in range(SMALL_BYTES // 20 // (length + 4) // _BATCH):
                requests = [client.open([], options) for _ in range(_BATCH)]
                client.propose(requests, rng.integers(50_000, size=(_BATCH, length)), 0)
                for request in requests:
                    client.finish(request)
            (size,) = list_namespace_info(name)
        yield Figure(
            f"bytes of a full corpus a token, in responses of {length}", SMALL_BYTES / size.tokens
        )


def measure_quiet_tenant(workloads: Workloads) -> Iterator[Figure]:
    """Its last quarter is drafted for, from the three before."""
    requests, rates = workloads["agent_tau"], []
    options = DraftOptions(drafter="suffix", namespace="quiet", min_confidence=0)
    later = len(requests) * 3 // 4
    for busy_tokens in (0, BUSY_TOKENS):
        with (
            running_daemon(2, corpus_bytes=SMALL_BYTES) as name,
            Client.connect(name, None) as client,
        ):
            decode(client, requests[:later], options)
            if busy_tokens:
                Traffic(workloads).store(client, busy_tokens)
            rates.append(tokens_per_step(decode(client, requests[later:], options)))
    title = f"a quiet tenant's tokens per step after a flood, {rates[1]:.3f} over {rates[0]:.3f}"
    yield Figure(title, rates[1] / rates[0], lowest=0.95)


def measure_job(name: str, title: str, job: Callable[[], object]) -> Iterator[Figure]:
    status = read_status(name)
    supervisor, peak_bytes = psutil.Process(status.pid), 0
    others, began_s = set(supervisor.children()), time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job)
        while not running.done():
            for process in set(supervisor.children()) - others:
                peak_bytes = max(peak_bytes, _private_bytes(process))
            time.sleep(0.002)
    running.result()
    yield Figure(f"s for {title}", time.perf_counter() - began_s)
    yield Figure(
        f"its own memory, {peak_bytes / 2**20:.1f} MiB, over the corpus",
        peak_bytes / status.corpus_bytes,
        0.1,
    )


def _private_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_full_info().uss)
    except psutil.Error:
        return 0


def measure_jobs(workloads: Workloads) -> Iterator[Figure]:
    with (
        tempfile.TemporaryDirectory() as folder,
        running_daemon(1, state_dir=folder, snapshot_interval_s=10**6) as name,
    ):
        with Client.connect(name, None) as client:
            Traffic(workloads).store(client, DEFAULT_CORPUS_BYTES // 20)
            decode(client, workloads["chat"], DraftOptions(drafter="suffix", namespace="gone"))
        yield from measure_job(
            name, "a listing of a full corpus", lambda: list_namespace_info(name)
        )
        yield from measure_job(
            name, "a forget, with its save", lambda: forget_namespace(name, "gone")
        )


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    workloads = load_workloads(traces)
    report([*measure_short_responses(), *measure_quiet_tenant(workloads), *measure_jobs(workloads)])


if __name__ == "__main__":
    main()
