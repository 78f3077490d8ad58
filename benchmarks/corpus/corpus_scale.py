"""Put 100 million tokens through a corpus of the default size, then save and load it."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import click
import numpy as np
import psutil

from benchmarks.support.common import Figure, report, running_daemon, traces_argument
from benchmarks.support.decoding import DEFAULT, TimedClient, decode
from benchmarks.support.workloads import Workloads, load_workloads
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.shm import Client
from ngramd.shm.admin.config import DEFAULT_CORPUS_BYTES
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.corpus import list_namespace_info

TOKENS: Final = 100_000_000
TOKEN_BYTES_MAX: Final = 40
BULK_LEN: Final = 4096
_PROBES: Final = 5  # Each of 40 requests. The median of their p99s is taken.


class Traffic:
    """The traces over and over, each time under shuffled ids, so that the text is always new."""

    def __init__(self, workloads: Workloads) -> None:
        self._requests = list(itertools.chain.from_iterable(workloads.values()))
        self._responses = [np.array(request.response, np.int32) for request in self._requests]
        self._vocab_size = 1 + max(
            max(*request.response, request.prompt.max(initial=0)) for request in self._requests
        )
        self._rng = np.random.default_rng(0)

    def _new_ids(self) -> "np.typing.NDArray[np.int32]":
        return self._rng.permutation(self._vocab_size).astype(np.int32)

    def store(self, client: Client, tokens: int, in_bulk: bool = False) -> float:
        """Return the ns in `propose` for each token. In bulk, calls are too few to count."""
        stored = spent_ns = 0
        while stored < tokens:
            ids, responses = self._new_ids(), self._responses
            if in_bulk:
                text = np.concatenate(responses)
                responses = np.array_split(text, len(text) // BULK_LEN + 1)
            for response in itertools.takewhile(lambda _: stored < tokens, responses):  # noqa: B023
                request, row = client.open([], DEFAULT), ids[response][None]
                began_ns = time.perf_counter_ns()
                client.propose([request], row, 0)
                spent_ns += time.perf_counter_ns() - began_ns
                client.finish(request)
                stored += len(response)
        return spent_ns / stored

    def p99_us(self, client: Client, name: str) -> float:
        p99s = []
        for _ in range(_PROBES):
            timed, ids = TimedClient(client, name), self._new_ids()
            sample = self._requests[:: len(self._requests) // 40 + 1]
            renamed = [RecordedRequest([ids[r.prompt]], ids[r.response].tolist()) for r in sample]
            decode(timed, renamed, DEFAULT)
            p99s.append(np.percentile([ns for _, ns in timed.steps], 99))
        return float(np.median(p99s)) / 1000


def memory_mib(name: str) -> tuple[float, float]:
    """The largest of the workers' shared memory, and their private memory together."""
    infos = [psutil.Process(worker.pid).memory_info() for worker in read_status(name).workers]
    maps = psutil.Process(read_status(name).workers[0].pid).memory_maps(grouped=False)
    (corpus_bytes,) = (mapping.rss for mapping in maps if mapping.size == DEFAULT_CORPUS_BYTES)
    return corpus_bytes / 2**20, sum(info.rss - info.shared for info in infos) / 2**20


def measure_filling(name: str, traffic: Traffic) -> Iterator[Figure]:
    capacity = DEFAULT_CORPUS_BYTES // TOKEN_BYTES_MAX
    with Client.connect(name, None) as client:
        traffic.store(client, capacity // 10)
        tenth_us = traffic.p99_us(client, name)
        traffic.store(client, 2 * capacity)
        _, private_when_full = memory_mib(name)
        bulk_ns = traffic.store(client, TOKENS // 10, in_bulk=True)
        traffic.store(client, TOKENS - read_status(name).stored_tokens)
        full_us = traffic.p99_us(client, name)
    corpus_mib, private_mib = memory_mib(name)
    held = sum(size.tokens for size in list_namespace_info(name))
    yield Figure("ns to store a token in the full corpus", bulk_ns, 50)
    yield Figure(f"bytes for each of {held:,} tokens held", DEFAULT_CORPUS_BYTES / held, 40)
    yield Figure("MiB of corpus in memory at the end", corpus_mib)
    yield Figure("MiB that workers grew by once it was full", private_mib - private_when_full, 4)
    title = f"p99 step when full over a tenth full, {full_us:.1f} over {tenth_us:.1f} µs"
    yield Figure(title, full_us / tenth_us, 2)


def measure_all(traffic: Traffic) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        with running_daemon(1, state_dir=folder, snapshot_interval_s=10**6) as name:
            yield from measure_filling(name, traffic)
            began_s = time.perf_counter()
        yield Figure("s to stop, with a save", time.perf_counter() - began_s)
        (snapshot,) = Path(folder).iterdir()
        yield Figure("MiB in the snapshot", snapshot.stat().st_size / 2**20)
        began_s = time.perf_counter()
        with running_daemon(1, state_dir=folder):
            yield Figure("s to start, with that snapshot", time.perf_counter() - began_s)


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    report(list(measure_all(Traffic(load_workloads(traces)))))


if __name__ == "__main__":
    main()
