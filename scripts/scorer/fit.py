"""Fit the scorer to the traces in a folder and its `more` subfolder, and write the weights.

With --check it writes nothing. Instead it leaves out each trace in turn, fits to the others, and
compares the result with the shipped weights on the trace that was left out.
"""

import functools
import json
import re
from collections.abc import Collection
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Final, NamedTuple

import click
import numpy as np

from benchmarks.support.common import print_heading, print_row, traces_argument
from benchmarks.support.workloads import BYTES, load_workloads
from ngramd.daemon.drafters.suffix.scorer import WEIGHTS_PATHS, read_weights
from scripts.scorer.simulation import K, Outcome, Trace, simulate
from scripts.scorer.training import train

# The scorer's choices shape what it sees next, so each round decodes with the last one's weights.
# A round is the number of steps to record from every trace, and the number of epochs.
_ROUNDS: Final = ((4000, 4), (8000, 6), (60_000, 30))
_USUAL_TOKENS_PER_STEP: Final = 2.5
_FITTED_TREE_SIZE: Final = 16


class Traffic(NamedTuple):
    """This holds one trace twice: with its own tokenizer, and with a token per byte."""

    in_tokens: Trace
    in_bytes: Trace


def fit(traffic: Collection[Traffic], for_trees: bool) -> dict[str, Any]:
    weights: dict[str, Any] | None = None
    record = functools.partial(_record, tree_size=_FITTED_TREE_SIZE if for_trees else 0)
    for steps, epochs in _ROUNDS:
        outcomes = []
        for in_tokens, in_bytes in traffic:
            outcomes += [
                record(in_tokens, weights, steps),
                record(in_tokens[::3], weights, steps // 5, has_corpus=False),
                record(in_bytes[: len(in_bytes) // 3], weights, steps // 4),
            ]
            if not for_trees:  # A hurried draft is a chain.
                outcomes.append(record(in_tokens[::3], weights, steps // 20, is_hurried=True))
        weights = train(outcomes, epochs)
    assert weights is not None
    return weights


def _record(
    trace: Trace,
    weights: dict[str, Any] | None,
    steps: int,
    tree_size: int,
    has_corpus: bool = True,
    is_hurried: bool = False,
) -> Outcome:
    share = steps * _USUAL_TOKENS_PER_STEP / sum(len(response) for _, response in trace)
    return simulate(trace, weights, has_corpus, share, is_hurried, tree_size)


def format_weights(weights: dict[str, Any]) -> str:
    """Return the weights as JSON, with a line for each input's row."""
    return re.sub(r'([{,])"', r'\1\n"', json.dumps(weights, separators=(",", ":"))) + "\n"


def _load(traces: Path, tokenizer: str | None) -> dict[str, Trace]:
    return {
        name: [(one.prompt, np.array(one.response, np.int32)) for one in requests]
        for name, requests in load_workloads(traces, tokenizer, more=True).items()
    }


@click.command(help=__doc__)
@traces_argument
@click.option("--check", is_flag=True, help="Cross-validate, and write nothing.")
@click.option("--tree", is_flag=True, help="Fit the weights for trees instead of chains.")
def main(traces: Path, check: bool, tree: bool) -> None:
    in_tokens, in_bytes = _load(traces, None), _load(traces, BYTES)
    traffic = {name: Traffic(in_tokens[name], in_bytes[name]) for name in in_tokens}
    if not check:
        WEIGHTS_PATHS[tree].write_text(format_weights(fit(traffic.values(), tree)))
        return
    if len(traffic) < 2:
        raise click.UsageError(f"{traces} holds too few .jsonl traces")
    shipped = read_weights(tree)
    print_heading("trace", "shipped weights", "fitted without it", "ratio")
    ratios = []
    for name, trace in in_tokens.items():
        refitted = fit([one for other, one in traffic.items() if other != name], tree)
        seen, unseen = (
            simulate(trace, one, True, tree_size=K * tree).tokens_per_step
            for one in (shipped, refitted)
        )
        ratios.append(unseen / seen)
        print_row(name, f"{seen:.3f}", f"{unseen:.3f}", f"{ratios[-1]:.3f}")
    click.echo(f"\nTokens per step. The ratios' geometric mean is {geometric_mean(ratios):.3f}.")


if __name__ == "__main__":
    main()
