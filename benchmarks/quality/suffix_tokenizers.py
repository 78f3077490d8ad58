"""Compare the `suffix` drafter with tuned Arctic on every trace, under several tokenizers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

import click

from benchmarks.peers.arctic_peer import TUNED, ArcticProposer
from benchmarks.quality.calibration import CalibratedClient
from benchmarks.support.common import Figure, print_heading, print_row, report, traces_argument
from benchmarks.support.decoding import decode, new_daemon_client, tokens_per_step
from benchmarks.support.workloads import TOKENIZERS, Workloads, load_workloads

GAIN_MIN: Final = 1.03
CALIBRATION_ERROR_MAX: Final = 0.05


def measure(tokenizer: str, workloads: Workloads) -> Iterator[Figure]:
    rows = []
    for trace in workloads.values():
        with new_daemon_client() as timed:
            calibrated = CalibratedClient(timed.client)
            ours = tokens_per_step(decode(calibrated, trace))
        theirs = tokens_per_step(decode(ArcticProposer(TUNED), trace))
        rows.append((ours, ours / theirs, calibrated.error(), calibrated.optimism()))
    _, gains, errors, _ = columns = list(zip(*rows, strict=True))
    print_heading(tokenizer, *workloads)
    titles = "tokens per step", "over tuned Arctic", "calibration error", "expected over accepted"
    for title, column in zip(titles, columns, strict=True):
        print_row(title, *(f"{value:.3f}" for value in column))
    click.echo()
    yield Figure(f"{tokenizer}: the least gain", min(gains), lowest=GAIN_MIN)
    yield Figure(f"{tokenizer}: the worst calibration error", max(errors), CALIBRATION_ERROR_MAX)


@click.command(help=__doc__)
@traces_argument
@click.option("--tokenizer", "tokenizers", multiple=True, default=TOKENIZERS, show_default=True)
def main(traces: Path, tokenizers: Sequence[str]) -> None:
    figures: list[Figure] = []
    for tokenizer in tokenizers:
        figures += measure(tokenizer, load_workloads(traces, tokenizer, more=True))
    report(figures)


if __name__ == "__main__":
    main()
