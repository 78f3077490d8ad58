"""The governor on simulated engines, over the best fixed `min_confidence` for each in hindsight.

Every governor starts with no knowledge, and sees noisy times. The traffic is the traces', mixed.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

import click

from benchmarks.engine.devices import Step
from benchmarks.engine.simulation import ENGINES, Request, Simulation, over_the_best, run_fixed
from benchmarks.support.common import (
    Figure,
    print_heading,
    print_row,
    report,
    running_daemon,
    traces_argument,
)
from ngramd.cli.logs.traces import read_trace

TOKENS_EACH: Final = {1: 20_000, 4: 8000, 16: 4000, 64: 2000, 256: 1000}  # By batch.
CHANGES: Final = ((1, 64), (64, 1), (4, 256), (256, 16))
SETTLING_STEPS: Final = 200
WINDOW_TOKENS: Final = 300
REPEATS: Final = 8
_PROMPT_LEN_MAX: Final = 2048
_RESPONSE_LEN_MAX: Final = 512


def load_requests(traces: Path) -> list[Request]:
    recorded = [one for path in sorted(traces.glob("*.jsonl")) for one in read_trace(path)]
    return [
        (one.prompt[-_PROMPT_LEN_MAX:], one.response[:_RESPONSE_LEN_MAX])
        for one in recorded
        if len(one.response) > 1
    ]


def shuffled(requests: Sequence[Request], seed: int) -> list[Request]:
    return random.Random(seed).sample(requests, len(requests))


def at_one_load(
    daemon: str, requests: list[Request], batch: int, has_prefills: bool
) -> Iterator[float]:
    sample = shuffled(requests, batch)
    fixed = run_fixed(daemon, [sample], batch, TOKENS_EACH[batch], has_prefills=has_prefills)
    for engine in ENGINES.values():
        with Simulation(daemon, engine=engine, seed=batch, has_prefills=has_prefills) as governed:
            yield over_the_best(governed.run(sample, batch, TOKENS_EACH[batch]), fixed, engine)


def after_a_change(daemon: str, requests: list[Request], old: int, new: int) -> Iterator[float]:
    samples = [shuffled(requests, seed) for seed in range(REPEATS)]
    fixed = run_fixed(daemon, samples, new, WINDOW_TOKENS)
    for engine in ENGINES.values():
        steps: list[Step] = []
        for seed, sample in enumerate(samples):
            with Simulation(daemon, engine=engine, seed=seed) as governed:
                governed.run(shuffled(requests, -1 - REPEATS - seed), old, WINDOW_TOKENS)
                governed.run(sample[::-1], new, SETTLING_STEPS, in_steps=True)
                steps += governed.run(sample, new, WINDOW_TOKENS)
        yield over_the_best(steps, fixed, engine)


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    requests, steady, changed = load_requests(traces), [], []
    print_heading("requests in flight", *ENGINES)
    with running_daemon(1) as daemon:
        for has_prefills, batch in itertools.product((False, True), TOKENS_EACH):
            steady += (ratios := list(at_one_load(daemon, requests, batch, has_prefills)))
            print_row(
                f"{batch}{', with prefills' * has_prefills}", *(f"{ratio:.3f}" for ratio in ratios)
            )
        for old, new in CHANGES:
            changed += (ratios := list(after_a_change(daemon, requests, old, new)))
            print_row(f"{old}, then {new}", *(f"{ratio:.3f}" for ratio in ratios))
    click.echo()
    report(
        [
            Figure("the least, at one load", min(steady), lowest=0.97),
            Figure(f"the least, {SETTLING_STEPS} steps after a change", min(changed), lowest=0.97),
        ]
    )


if __name__ == "__main__":
    main()
