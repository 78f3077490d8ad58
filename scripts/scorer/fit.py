"""Fit the scorer to the traces in a folder, and write the `suffix` drafter's weights.json.

With --check it writes nothing. It fits once for each trace, without that trace, and shows how
well that trace is then drafted beside the shipped weights.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Final

import click
import numpy as np

from benchmarks.common import print_heading, print_row, traces_argument
from ngramd.daemon.drafters.suffix.scorer import WEIGHTS_PATH, read_weights
from ngramd.integration.replay.traces import read_trace
from scripts.scorer.simulation import Trace, simulate
from scripts.scorer.training import train

# The scorer's choices shape what it sees next, so each round decodes with the last one's weights.
# Each has a number of steps to record from every trace, and of epochs.
_ROUNDS: Final = ((6000, 2), (10_000, 4), (35_000, 24))
_USUAL_TOKENS_PER_STEP: Final = 2.5


def fit(traces: Collection[Trace]) -> dict[str, Any]:
    """Each trace gives as many steps as any other, and a quarter as many again with no corpus."""
    weights: dict[str, Any] | None = None
    rates = [_USUAL_TOKENS_PER_STEP] * len(traces)
    for steps, epochs in _ROUNDS:
        example_sets = []
        for number, trace in enumerate(traces):
            share = steps * rates[number] / sum(len(response) for _, response in trace)
            rates[number], examples = simulate(trace, weights, True, share)
            example_sets += [examples, simulate(trace[::3], weights, False, share / 2)[1]]
        weights = train(example_sets, epochs)
    assert weights is not None
    return weights


def format_weights(weights: dict[str, Any]) -> str:
    """JSON with a line for each input's row."""
    return re.sub(r'([{,])"', r'\1\n"', json.dumps(weights, separators=(",", ":"))) + "\n"


@click.command(help=__doc__)
@traces_argument
@click.option("--check", is_flag=True)
def main(traces: Path, check: bool) -> None:
    workloads = {
        path.stem: [(one.prompt, np.array(one.response, np.int32)) for one in read_trace(path)]
        for path in sorted(traces.glob("*.jsonl"))
    }
    if len(workloads) <= check:
        raise click.UsageError(f"{traces} holds too few .jsonl traces")
    if not check:
        WEIGHTS_PATH.write_text(format_weights(fit(workloads.values())))
        return
    shipped = read_weights()
    print_heading("trace", "shipped weights", "fitted without it", "ratio")
    ratios = []
    for name, trace in workloads.items():
        blind = fit([other for other in workloads.values() if other is not trace])
        seen, unseen = (simulate(trace, weights, True)[0] for weights in (shipped, blind))
        ratios.append(unseen / seen)
        print_row(name, f"{seen:.3f}", f"{unseen:.3f}", f"{ratios[-1]:.3f}")
    click.echo(f"\nTokens per step. The ratios' geometric mean is {geometric_mean(ratios):.3f}.")


if __name__ == "__main__":
    main()
