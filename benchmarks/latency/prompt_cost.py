"""Measure what a prompt costs: time until it is indexed, and memory, for each of its tokens.

Each case gets a new daemon with one worker, so every page that it touches is a fresh one.
"""

import ctypes
import time
from pathlib import Path
from typing import Final

import click
import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.support.common import (
    await_indexing,
    cut_windows,
    load_text,
    print_heading,
    print_row,
    traces_argument,
)
from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.segment.mapping import Segment

TOKEN_NS_MAX: Final = 50
SHAPES: Final = ((256, 2048), (64, 32 * 1024), (8, 128 * 1024))
TARGET_OPTIONS: Final = DraftOptions(prompt_lookup_min=5, prompt_lookup_max=15)
OTHER_OPTIONS: Final = (
    DraftOptions(prompt_lookup_min=5, prompt_lookup_max=15, tie="latest"),
    DraftOptions(prompt_lookup_min=1, prompt_lookup_max=8),
    DraftOptions(prompt_lookup_min=1, prompt_lookup_max=8, tie="latest"),
)
SUFFIX_OPTIONS: Final = DraftOptions(drafter="suffix")
TOKEN_BYTES_MAX: Final = {TARGET_OPTIONS: 24, SUFFIX_OPTIONS: 40}


def measure(prompts: NDArray[np.int32], options: DraftOptions) -> list[float]:
    """For each token: ns in `open`, ns until indexed, and resident bytes in both processes."""
    lists = prompts.tolist()
    with PrivateDaemon(1) as daemon, Client.connect(daemon.name, deadline_ms=None) as client:
        segment = Segment.attach(daemon.name)
        segment.prefault()
        client.propose([client.open(lists[0][:2000], options)], [[]], 1)  # Maps the code.
        processes = [psutil.Process(), psutil.Process(read_status(daemon.name).workers[0].pid)]
        ctypes.CDLL(None).malloc_trim(0)  # Or reused memory would look free.
        bytes_before = sum(process.memory_info().rss for process in processes)
        began_ns = time.perf_counter_ns()
        requests = [client.open(prompt, options) for prompt in lists]
        opened_ns = time.perf_counter_ns()
        await_indexing(client, segment, requests)
        indexed_ns = time.perf_counter_ns()
        grown_bytes = sum(process.memory_info().rss for process in processes) - bytes_before
    totals = (opened_ns - began_ns, indexed_ns - began_ns, grown_bytes)
    return [total / prompts.size for total in totals]


@click.command(help=__doc__)
@traces_argument
@click.option("--rounds", default=3, show_default=True, help="The median is reported.")
def main(traces: Path, rounds: int) -> None:
    text = load_text(traces)
    rng = np.random.default_rng(0)
    missed = 0
    print_heading("prompts x tokens", "drafter", "ns in open", "ns until indexed", "bytes")
    cases = [(shape, options) for options in TOKEN_BYTES_MAX for shape in SHAPES]
    for shape, options in cases + [(SHAPES[-1], options) for options in OTHER_OPTIONS]:
        results = [measure(cut_windows(text, *shape, rng), options) for _ in range(rounds)]
        costs = np.median(results, axis=0)
        if options in TOKEN_BYTES_MAX:
            missed += costs[1] > TOKEN_NS_MAX or costs[2] > TOKEN_BYTES_MAX[options]
        title = f"`{options.drafter}`"
        if options.drafter == "ngram":
            title += f", {options.prompt_lookup_min} to {options.prompt_lookup_max}, {options.tie}"
        print_row("{} x {}".format(*shape), title, *(f"{cost:.1f}" for cost in costs))
    if missed:
        raise click.ClickException(f"{missed} case(s) missed a target")


if __name__ == "__main__":
    main()
