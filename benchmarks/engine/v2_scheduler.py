"""Tokens per second under vLLM's real V2 scheduler, with simulated devices and steady arrivals.

Run it in the environment of vLLM 0.36. The rivals are no speculation, and vLLM's `suffix` at the
fixed k that proves best for each figure. ngramd has its default k and a namespace, and its governor
starts each run with no knowledge.
"""

import contextlib
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import click

from benchmarks.engine.devices import DEVICES, Device, Step
from benchmarks.engine.scheduled import Histories, Ngramd, Runner, VllmSuffix, new_config, serve
from benchmarks.support.common import (
    Figure,
    print_heading,
    print_row,
    report,
    running_daemon,
    traces_argument,
)
from benchmarks.support.workloads import load_workloads
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.integration.vllm.flags import engine_arguments
from ngramd.integration.vllm.generations import Generation
from ngramd.shm.limits import ENGINE_K

# By the requests in flight, this is how many response tokens a run has.
TOKENS: Final = {1: 6000, 8: 20_000, 64: 70_000, 256: 200_000}
FIXED_KS: Final = (1, 2, 3, 5, 8, 16, 32)


class Contest:
    def __init__(self, daemon: str, k: int) -> None:
        self._rivals = {
            k: new_config({"method": "suffix", "num_speculative_tokens": k} if k else None)
            for k in (0, *FIXED_KS)
        }
        options = {"name": daemon, "deadline_ms": None}
        self._ours = new_config(engine_arguments(Generation.V2, k, options)["speculative_config"])
        self._options, self._runs = options, itertools.count()

    def run_rival(self, k: int, trace: Sequence[RecordedRequest], in_flight: int) -> list[Step]:
        """Return the steps at a fixed k, which are the same on every device."""
        histories = Histories()
        runner = Runner(self._rivals[k], histories, VllmSuffix(histories) if k else None)
        return serve(self._rivals[k], runner, trace, in_flight, TOKENS[in_flight])

    def run_ours(
        self, device: Device, trace: Sequence[RecordedRequest], in_flight: int
    ) -> list[Step]:
        config, histories, run = self._ours, Histories(), next(self._runs)
        config.speculative_config.speculator_options = self._options | {"namespace": f"run {run}"}
        speculator: Any = Ngramd(config, histories, device, seed=run)
        with contextlib.closing(speculator):
            runner = Runner(config, histories, speculator)
            return serve(config, runner, trace, in_flight, TOKENS[in_flight])


@click.command(help=__doc__, context_settings={"show_default": True})
@traces_argument
@click.option("-k", default=ENGINE_K, help="ngramd's ceiling.")
@click.option("--in-flight", "loads", type=click.Choice(TOKENS), multiple=True, default=TOKENS)
def main(traces: Path, k: int, loads: list[int]) -> None:
    over_plain, over_suffix = [], []
    with running_daemon(1) as daemon:
        contest = Contest(daemon, k)
        print_heading("over no speculation / over `suffix` (its k)", *DEVICES)
        for (name, trace), in_flight in itertools.product(load_workloads(traces).items(), loads):
            rivals = {one: contest.run_rival(one, trace, in_flight) for one in (0, *FIXED_KS)}
            cells = []
            for device in DEVICES.values():
                speeds = {one: device.tokens_per_second(steps) for one, steps in rivals.items()}
                best_k = max(FIXED_KS, key=speeds.__getitem__)
                ours = device.tokens_per_second(contest.run_ours(device, trace, in_flight))
                over_plain.append(ours / speeds[0])
                over_suffix.append(ours / speeds[best_k])
                cells.append(f"{over_plain[-1]:.2f} / {over_suffix[-1]:.2f} ({best_k})")
            print_row(f"`{name}`, {in_flight}", *cells)
    click.echo()
    mean = statistics.geometric_mean(map(min, over_plain, over_suffix))
    report(
        [
            Figure("the least over no speculation", min(over_plain), lowest=0.97),
            Figure("the least over `suffix` at its best k", min(over_suffix), lowest=0.97),
            Figure("the geometric mean over the better of those", mean, lowest=1.05),
        ]
    )


if __name__ == "__main__":
    main()
