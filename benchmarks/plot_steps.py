"""Draw a step's time against the history's length, beside vLLM's proposer, as an SVG file."""

import functools
from pathlib import Path
from typing import Final

import click
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.common import load_text, running_daemon, traces_argument
from benchmarks.rounds import compare, plan_round
from benchmarks.step_latency import PAUSES_S, time_client
from ngramd.shm import Client
from ngramd.shm.segment.mapping import Segment

BATCH: Final = 32
HISTORY_LENS: Final = [512 << power for power in range(0, 9, 2)]
ROUNDS: Final = 4
_LINE_STYLES: Final = {"back to back": "-", "paced": "--"}
_COLOURS: Final = {"vLLM": "#c2571a", "ngramd": "#1f6fb2"}


@click.command(help=__doc__)
@traces_argument
@click.argument("picture", type=click.Path(dir_okay=False, path_type=Path))
def main(traces: Path, picture: Path) -> None:
    text, rng = load_text(traces), np.random.default_rng(0)
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    with running_daemon(2) as name, Client.connect(name, None) as client:
        timer = functools.partial(time_client, client, Segment.attach(name))
        for mode, line_style in _LINE_STYLES.items():
            times_us = [
                compare(
                    timer, [plan_round(text, BATCH, n, PAUSES_S[mode], rng) for _ in range(ROUNDS)]
                )
                for n in HISTORY_LENS
            ]
            medians_us = np.array(times_us)[:, ::2].T
            for (who, colour), line in zip(_COLOURS.items(), medians_us, strict=True):
                axes.loglog(HISTORY_LENS, line, f"o{line_style}", c=colour, label=f"{who}, {mode}")
    axes.set_xticks(HISTORY_LENS, [f"{length:,}" for length in HISTORY_LENS])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel=f"tokens in each of {BATCH} histories", ylabel="median step, µs")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
