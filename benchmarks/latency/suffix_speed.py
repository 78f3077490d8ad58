"""Time the `suffix` drafter's steps, round trip included, beside Arctic Inference's loop."""

from collections.abc import Iterator
from pathlib import Path
from typing import Final

import click
import numpy as np

from benchmarks.peers.arctic_peer import DEFAULTS, TUNED, ArcticProposer
from benchmarks.support.common import Figure, print_heading, print_row, report, traces_argument
from benchmarks.support.decoding import DEFAULT, FULL, decode, new_daemon_client
from benchmarks.support.workloads import Workloads, load_workloads

LARGE_BATCH: Final = 32
SETTINGS: Final = (("defaults", DEFAULTS, DEFAULT), ("best", TUNED, FULL))


def median_us(steps: list[tuple[int, int]], batch: int) -> float:
    return float(np.median([ns for size, ns in steps if size == batch])) / 1000


def measure(workloads: Workloads) -> Iterator[Figure]:
    print_heading("requests", "settings", "", *workloads)
    for batch in (1, LARGE_BATCH):
        for title, their_settings, our_options in SETTINGS:
            theirs, ours = [], []
            for trace in workloads.values():
                arctic = ArcticProposer(their_settings)
                decode(arctic, trace, concurrency=batch)
                theirs.append(median_us(arctic.steps, batch))
                with new_daemon_client() as client:
                    decode(client, trace, our_options, batch)
                ours.append(median_us(client.steps, batch))
            for name, times_us in (("Arctic", theirs), ("ngramd", ours)):
                print_row(batch, title, name, *(f"{us:.1f}" for us in times_us))
            if batch == 1:
                yield Figure(f"µs for a draft on the slowest trace, {title}", max(ours), 20)
            else:
                speedup = min(np.divide(theirs, ours))
                yield Figure(f"the least speed-up for {batch} requests, {title}", speedup, lowest=2)


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    figures = list(measure(load_workloads(traces)))
    click.echo()
    report(figures)


if __name__ == "__main__":
    main()
