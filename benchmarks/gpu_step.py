"""Time the V2 shim beside vLLM's Triton n-gram and suffix kernels. It needs vLLM 0.35.

This has not run on a GPU.
"""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, NamedTuple

import click
import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.common import (
    cut_windows,
    load_text,
    print_heading,
    print_row,
    traces_argument,
    wait_for_indexers,
)
from benchmarks.gpu_runner import PlannedStep, StandInV2Runner
from benchmarks.rounds import LOOKUP, NEW_TOKENS
from benchmarks.stand_in_runner import new_vllm_config
from ngramd.integration.vllm.v2_proposer import V2Proposer
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.segment.mapping import Segment

K: Final = 8
CASES: Final = ((1, 550), (32, 2048), (256, 2048), (64, 32 * 1024), (8, 128 * 1024))
DRAFTER_OPTIONS: Final[dict[str, dict[str, Any]]] = {
    "ngram": LOOKUP,
    "suffix": {"namespace": "bench"},
}


class Figures(NamedTuple):
    alone_us: float  # The median from sampled tokens to drafts, on a device with no other work.
    added_us: float  # The mean that drafting adds to a step, where the host may run ahead.
    drafts: list[list[list[int]]]


class Bench(NamedTuple):
    device: torch.device
    steps: int  # For each figure.
    forward: Callable[[], object]  # Keeps the device busy, as a model does.
    segment: Segment

    def measure(self, runner: StandInV2Runner, windows: NDArray[np.int32]) -> Figures:
        history_len = windows.shape[1] - 2 * self.steps * NEW_TOKENS
        ids = [f"request-{row}" for row in range(len(windows))]
        for request_id, window in zip(ids, windows, strict=True):
            runner.add(request_id, window[:history_len].tolist())
        planned = [
            runner.plan_step(dict(zip(ids, windows[:, at:][:, :NEW_TOKENS].tolist(), strict=True)))
            for at in range(history_len, windows.shape[1], NEW_TOKENS)
        ]
        alone_us, drafts = self._time_alone(runner, planned[: self.steps])
        looped = planned[self.steps :]
        history_lens = runner.history_lens.clone()
        undrafted_us = self._time_loop(runner, looped, lambda _step: None)
        runner.history_lens.copy_(history_lens)
        added_us = self._time_loop(runner, looped, runner.propose) - undrafted_us
        return Figures(alone_us, added_us, drafts)

    def _time_alone(
        self, runner: StandInV2Runner, planned: list[PlannedStep]
    ) -> tuple[float, list[list[list[int]]]]:
        elapsed_us, drafts = [], []
        for step in planned:
            runner.sample(step)
            began_us = self._finished_us()
            proposed = runner.propose(step)
            elapsed_us.append(self._finished_us() - began_us)
            drafts.append(proposed.tolist())
            wait_for_indexers(self.segment)  # As a prefill would.
        return float(np.median(elapsed_us)), drafts

    def _time_loop(
        self,
        runner: StandInV2Runner,
        planned: list[PlannedStep],
        propose: Callable[[PlannedStep], object],
    ) -> float:
        began_us = self._finished_us()
        for step in planned:
            self.forward()
            runner.sample(step)
            propose(step)
        return (self._finished_us() - began_us) / len(planned)

    def _finished_us(self) -> float:
        """The time, once the device has done all its work."""
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter_ns() / 1000


def new_vllm_speculator(drafter: str, config: Any, device: torch.device, req_states: Any) -> Any:
    from vllm.config import SpeculativeConfig
    from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
    from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

    defaults = {
        name: value for name, value in vars(SpeculativeConfig).items() if name.startswith("suffix_")
    }
    vars(config.speculative_config).update(defaults, **LOOKUP)
    build = NgramGPUSpeculator if drafter == "ngram" else SuffixSpeculator
    return build(config, device, req_states)


def compare(bench: Bench, drafter: str, windows: NDArray[np.int32]) -> list[float]:
    options = {"name": bench.segment.name, "deadline_ms": None, **DRAFTER_OPTIONS[drafter]}
    figures = []
    for build in (
        functools.partial(new_vllm_speculator, drafter),
        functools.partial(V2Proposer, group=None),
    ):
        runner = StandInV2Runner(new_vllm_config(options, K, *windows.shape), bench.device, build)
        figures.append(bench.measure(runner, windows))
        runner.speculator.shutdown()
    theirs, ours = figures
    if drafter == "ngram" and ours.drafts != theirs.drafts:
        raise click.ClickException("ngramd and vLLM gave different n-gram drafts")
    return [theirs.alone_us, ours.alone_us, theirs.added_us, ours.added_us]


@click.command(help=__doc__)
@traces_argument
@click.option("--device", "device_name", default="cuda", show_default=True)
@click.option("--steps", default=200, show_default=True, type=click.IntRange(1))
@click.option("--case", "cases", type=(int, int), multiple=True, help="Requests, and their length.")
@click.option("--forward-size", default=8192, show_default=True, help="Of the matrix it squares.")
def main(
    traces: Path, device_name: str, steps: int, cases: list[tuple[int, int]], forward_size: int
) -> None:
    device = torch.device(device_name)
    if not torch.get_device_module(device).is_available():
        raise click.ClickException(f"torch {torch.__version__} sees no {device.type} device")
    text, rng = load_text(traces), np.random.default_rng(0)
    weights = torch.randn((forward_size, forward_size), dtype=torch.bfloat16, device=device)
    forward = functools.partial(torch.mm, weights, weights, out=torch.empty_like(weights))
    forward()  # The first call loads its library.
    times = ("vLLM alone", "ngramd alone", "vLLM adds", "ngramd adds")
    print_heading("requests x history", "drafter", *times)
    with PrivateDaemon() as daemon:
        bench = Bench(device, steps, forward, Segment.attach(daemon.name))
        for batch, history_len in cases or CASES:
            windows = cut_windows(text, batch, history_len + 2 * steps * NEW_TOKENS, rng)
            for drafter in DRAFTER_OPTIONS:
                cells = [f"{figure:.1f}" for figure in compare(bench, drafter, windows)]
                print_row(f"{batch} x {history_len}", drafter, *cells)
    click.echo("\nTimes are in microseconds. Every n-gram draft was the same from both.")


if __name__ == "__main__":
    main()
