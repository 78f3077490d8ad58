"""Tokens per second of the hybrid under vLLM's real V2 scheduler, with simulated devices.

Run it in the environment of vLLM 0.36. The head is a stand-in, and each of its tokens costs 6% of a
plain step. The rival is the head alone at the fixed length that proves best for each figure. The
hybrid keeps that config, as a user would, and starts each run with no knowledge. Only the requests
that the head has guesses for are served. The trace's earlier responses are the engine's base.
"""

import contextlib
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Final

import click
import numpy as np

from benchmarks.engine.devices import DEVICES, Device, Step
from benchmarks.engine.scheduled import Histories, Runner, Speculator, new_config, serve
from benchmarks.engine.scheduled_head import Head, Hybrid, write_eagle_head
from benchmarks.engine.v2_scheduler import TOKENS
from benchmarks.support.common import (
    Figure,
    print_heading,
    print_row,
    report,
    running_daemon,
    traces_argument,
)
from benchmarks.support.heads import HeadTrace, load_head_traces
from ngramd.integration.core.engine import Sampling
from ngramd.integration.vllm.flags import hybrid_arguments
from ngramd.integration.vllm.generations import Generation
from ngramd.shm import Client, DraftOptions

HEAD_LENS: Final = (1, 2, 3, 4, 6, 8)


class Contest:
    def __init__(self, daemon: str, folder: Path) -> None:
        self._daemon, self._runs, self._bases = daemon, itertools.count(), set[str]()
        self._options = {"name": daemon, "deadline_ms": None}
        heads = {length: write_eagle_head(folder, length) for length in HEAD_LENS}
        self._rivals = {length: new_config(dict(head)) for length, head in heads.items()}
        self._ours = {
            length: new_config(*hybrid_arguments(Generation.V2, head, None, self._options).values())
            for length, head in heads.items()
        }

    def run_rival(self, length: int, trace: HeadTrace, in_flight: int) -> list[Step]:
        """Return the head's steps, which are the same on every device."""
        histories = Histories()
        head = Head(histories, list(trace.guesses.values()))
        return _serve(self._rivals[length], histories, head, trace, in_flight)

    def run_ours(
        self, length: int, device: Device, name: str, trace: HeadTrace, in_flight: int
    ) -> tuple[list[Step], float]:
        """Return the hybrid's steps, and its own estimate of its speed-up."""
        config, histories, run = self._ours[length], Histories(), next(self._runs)
        namespaces = {"namespace": f"run {run}", "base_namespace": name}
        config.speculative_config.speculator_options = self._options | namespaces
        head = Head(histories, list(trace.guesses.values()))
        with contextlib.closing(Hybrid(config, histories, device, run, head)) as hybrid:
            chosen = hybrid._proposer._core._request_options.choose(Sampling({}, (), None), 1)
            self._fill_base(str(chosen.base_namespace), trace)
            return _serve(config, histories, hybrid, trace, in_flight), hybrid.estimate_speedup()

    def _fill_base(self, base: str, trace: HeadTrace) -> None:
        with Client.connect(self._daemon, None) as client:
            for request in trace.requests[: 0 if base in self._bases else min(trace.guesses)]:
                handle = client.open(request.prompt, DraftOptions(namespace=base))
                client.propose([handle], [request.response], 0)
                client.finish(handle)
        self._bases.add(base)


def _serve(
    config: object, histories: Histories, speculator: Speculator, trace: HeadTrace, in_flight: int
) -> list[Step]:
    requests = [trace.requests[index] for index in trace.guesses]
    runner = Runner(config, histories, speculator)
    return serve(config, runner, requests, in_flight, TOKENS[in_flight])


@click.command(help=__doc__, context_settings={"show_default": True})
@traces_argument
@click.option("--in-flight", "loads", type=click.Choice(TOKENS), multiple=True, default=TOKENS)
def main(traces: Path, loads: list[int]) -> None:
    gains, errors = [], []
    with running_daemon(1, corpus_bytes=1 << 30) as daemon, tempfile.TemporaryDirectory() as folder:
        contest = Contest(daemon, Path(folder))
        print_heading("over the head alone (its length), and the live estimate", *DEVICES)
        for (name, trace), in_flight in itertools.product(load_head_traces(traces).items(), loads):
            rivals = {length: contest.run_rival(length, trace, in_flight) for length in HEAD_LENS}
            cells = []
            for device in DEVICES.values():
                speeds = {one: device.tokens_per_second(steps) for one, steps in rivals.items()}
                best = max(speeds, key=speeds.__getitem__)
                steps, estimate = contest.run_ours(best, device, name, trace, in_flight)
                gains.append(device.tokens_per_second(steps) / speeds[best])
                errors.append(abs(estimate / gains[-1] - 1))
                cells.append(f"{gains[-1]:.2f} ({best}), {estimate:.2f}")
            print_row(f"`{name}`, {in_flight}", *cells)
    click.echo()
    report(
        [
            Figure("the least over the head at its best length", min(gains), lowest=0.98),
            Figure("the geometric mean", statistics.geometric_mean(gains), lowest=1.15),
            Figure("the live estimate's median error", float(np.nanmedian(errors))),
            Figure("its largest error", float(np.nanmax(errors))),
        ]
    )


if __name__ == "__main__":
    main()
