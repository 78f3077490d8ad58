"""Show how drafts per second grow with the workers, and what a request costs the daemon."""

import os
from pathlib import Path
from typing import Final

import click

from benchmarks.support.common import (
    load_text,
    print_heading,
    print_row,
    running_daemon,
    traces_argument,
    workers_cpu_ns,
)
from benchmarks.support.decoding import DEFAULT
from benchmarks.support.stepping import NGRAM, Stepper
from ngramd.shm import Client

SHAPE: Final = (1024, 2048)
STEPS: Final = 100


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    text, cores = load_text(traces), len(os.sched_getaffinity(0))
    costs = ("drafts per second", "workers' µs per draft")
    print_heading(
        "workers", *(f"`{name}` {cost}" for name in ("ngram", "suffix") for cost in costs)
    )
    for workers in sorted({cores, *(1 << power for power in range(cores.bit_length()))}):
        cells = []
        for options in (NGRAM, DEFAULT):
            with running_daemon(workers) as name, Client.connect(name, None) as client:
                stepper = Stepper(client, name, text, SHAPE, STEPS, options)
                used_before_ns = workers_cpu_ns(name)
                elapsed_ns = sum(stepper.run(STEPS, 0))
                used_ns = workers_cpu_ns(name) - used_before_ns
            drafts = STEPS * SHAPE[0]
            cells += [f"{drafts * 1e9 / elapsed_ns:,.0f}", f"{used_ns / drafts / 1000:.2f}"]
        print_row(workers, *cells)


if __name__ == "__main__":
    main()
