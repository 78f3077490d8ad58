"""Draw the `suffix` drafter's paced step beside vLLM's CPU proposer, as an SVG file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import click
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.latency.suffix_step import Result, measure
from benchmarks.support.common import (
    cut_windows,
    load_text,
    print_heading,
    print_row,
    traces_argument,
)
from benchmarks.support.mixed_traffic import Text, load_mix

BATCHES: Final = (1, 8, 32, 256)
BATCH: Final = 32
PROMPT_LENS: Final = (2048, 8192, 32_768, 131_072)
STEPS: Final = 500
_RESPONSE_LEN: Final = 1024
_WINDOWS: Final = 64


def draw(axes: Any, label: str, sizes: Sequence[int], results: Sequence[Result]) -> None:
    theirs = [np.median(result.vllm_us) for result in results]
    ours = [np.median(result.our_us) for result in results]
    axes.loglog(sizes, theirs, "o-", c="#c2571a", label="vLLM's CPU proposer")
    axes.loglog(sizes, ours, "o-", c="#1f6fb2", label="ngramd's default drafter, suffix")
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel(label)
    axes.grid(axis="y", alpha=0.3)
    print_heading(label, "ngramd µs", "vLLM µs")
    for size, our_us, their_us in zip(sizes, ours, theirs, strict=True):
        print_row(size, f"{our_us:,.0f}", f"{their_us:,.0f}")


@click.command(help=__doc__)
@traces_argument
@click.argument("picture", type=click.Path(dir_okay=False, path_type=Path))
def main(traces: Path, picture: Path) -> None:
    figure = Figure(figsize=(7, 2.9), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    mix, text, rng = load_mix(traces), load_text(traces), np.random.default_rng(0)
    draw(left, "requests", BATCHES, [measure(mix, batch, STEPS) for batch in BATCHES])
    results = []
    for length in PROMPT_LENS:
        windows = cut_windows(text, _WINDOWS, length + _RESPONSE_LEN, rng)
        results.append(measure([Text(window, length) for window in windows], BATCH, STEPS))
    draw(right, f"tokens in each of {BATCH} prompts", PROMPT_LENS, results)
    left.set_ylabel("median step, µs")
    figure.legend(handles=left.lines, loc="outside upper center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
