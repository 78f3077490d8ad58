"""Time what an engine loses to the V2 adapter, beside vLLM 0.36's own drafters if installed.

The engine is a stand-in for vLLM's async scheduling: it prepares and queues a step, and only then
reads the tokens of the step before. This has not run on a GPU.
"""

import functools
import importlib.util
import logging
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, NamedTuple

import click
import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.engine.gpu_runner import PlannedStep, StandInV2Runner
from benchmarks.latency.rounds import LOOKUP, NEW_TOKENS
from benchmarks.support.common import (
    cut_windows,
    load_text,
    print_heading,
    print_row,
    traces_argument,
    wait_for_indexers,
)
from benchmarks.support.stand_in_runner import new_vllm_config
from ngramd.integration.vllm.v2_proposer import V2Proposer
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.segment.mapping import Segment

K: Final = 8
CASES: Final = ((1, 550), (32, 2048), (256, 2048), (64, 32 * 1024), (8, 128 * 1024))
DRAFTER_OPTIONS: Final[dict[str, dict[str, Any]]] = {
    "ngram": LOOKUP,
    "suffix": {"namespace": "bench"},
}
BURST_STEPS: Final = 10  # From an idle device, as after a request's arrival.


class Figures(NamedTuple):
    alone_us: float  # From sampled tokens to drafts, on a device with no other work.
    added_us: float  # To each step.
    first_token_delay_us: float


class Bench(NamedTuple):
    device: torch.device
    steps: int  # For each figure, which is a median.
    forward: Callable[[], object]  # Keeps the device busy, as a model does.
    host_us: float  # To prepare a step.
    segment: Segment

    def measure(self, runner: StandInV2Runner, windows: NDArray[np.int32]) -> tuple[Figures, Any]:
        """Also return the drafts."""
        history_len = windows.shape[1] - 2 * self.steps * NEW_TOKENS
        ids = [f"request-{row}" for row in range(len(windows))]
        for request_id, window in zip(ids, windows, strict=True):
            runner.add(request_id, window[:history_len].tolist())
        planned = [
            runner.plan_step(dict(zip(ids, windows[:, at:][:, :NEW_TOKENS].tolist(), strict=True)))
            for at in range(history_len, windows.shape[1], NEW_TOKENS)
        ]
        alone_us, drafts = self._time_alone(runner, planned[: self.steps])
        losses = []
        for first in range(self.steps, len(planned), BURST_STEPS):
            burst, history_lens = planned[first : first + BURST_STEPS], runner.history_lens.clone()
            undrafted = self._time_burst(runner, burst, lambda _step: None)
            runner.history_lens.copy_(history_lens)
            losses.append(np.subtract(self._time_burst(runner, burst, runner.propose), undrafted))
        return Figures(alone_us, *np.median(losses, axis=0)), drafts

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

    def _time_burst(
        self,
        runner: StandInV2Runner,
        planned: list[PlannedStep],
        propose: Callable[[PlannedStep], object],
    ) -> tuple[float, float]:
        """The time of a step, and the time until the host has the first step's tokens."""
        backend = torch.get_device_module(self.device)
        sampled, read_us = [backend.Event() for _ in planned], []
        began_us = self._finished_us()
        for number, step in enumerate(planned):
            prepared_us = _now_us() + self.host_us
            while _now_us() < prepared_us:
                pass
            self.forward()
            runner.sample(step)
            sampled[number].record()  # vLLM copies its output before it drafts.
            propose(step)
            if number:
                sampled[number - 1].synchronize()
                read_us.append(_now_us())
        ended_us = self._finished_us()
        return (ended_us - began_us) / len(planned), min(read_us, default=ended_us) - began_us

    def _finished_us(self) -> float:
        """The time, once the device has done all its work."""
        torch.get_device_module(self.device).synchronize()
        return _now_us()


def _now_us() -> float:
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


def compare(bench: Bench, drafter: str, windows: NDArray[np.int32]) -> dict[str, Figures]:
    ours = functools.partial(V2Proposer, group=None)
    contenders: dict[str, tuple[Callable[..., Any], bool]] = {
        "ngramd": (ours, True),
        "ngramd, blocking": (ours, False),
    }
    if importlib.util.find_spec("vllm"):
        contenders["vLLM"] = functools.partial(new_vllm_speculator, drafter), True
    figures, drafts = {}, {}
    for name, (build, is_on_stream) in contenders.items():
        options = DRAFTER_OPTIONS[drafter] | {"name": bench.segment.name, "deadline_ms": None}
        if "namespace" in options:  # Or it would draft from the last one's copy of the same text.
            options["namespace"] = secrets.token_hex(8)
        config = new_vllm_config(options | {"stream_ordered": is_on_stream}, K, *windows.shape)
        runner = StandInV2Runner(config, bench.device, build)
        figures[name], drafts[name] = bench.measure(runner, windows)
        runner.speculator.shutdown()
    if drafter == "ngram" and any(found != drafts["ngramd"] for found in drafts.values()):
        raise click.ClickException(f"the n-gram drafts of {', '.join(drafts)} differ")
    return figures


@click.command(help=__doc__)
@traces_argument
@click.option("--device", "device_name", default="cuda", show_default=True)
@click.option("--steps", default=200, show_default=True, type=click.IntRange(1))
@click.option("--case", "cases", type=(int, int), multiple=True, help="Requests, and their length.")
@click.option("--forward-size", default=8192, show_default=True, help="Of the matrix it squares.")
@click.option("--host-us", default=1000.0, show_default=True, help="To prepare a step.")
def main(
    traces: Path,
    device_name: str,
    steps: int,
    cases: list[tuple[int, int]],
    forward_size: int,
    host_us: float,
) -> None:
    logging.basicConfig(level=logging.INFO)  # It says whether the stream passed its self-test.
    device = torch.device(device_name)
    if not torch.get_device_module(device).is_available():
        raise click.ClickException(f"torch {torch.__version__} sees no {device.type} device")
    text, rng = load_text(traces), np.random.default_rng(0)
    weights = torch.randn((forward_size, forward_size), dtype=torch.bfloat16, device=device)
    forward = functools.partial(torch.mm, weights, weights, out=torch.empty_like(weights))
    forward()  # The first call loads its library.
    times = ("alone", "added to a step", "added to a first token")
    print_heading("requests x history", "drafter", "of", *times)
    with PrivateDaemon() as daemon:
        bench = Bench(device, steps, forward, host_us, Segment.attach(daemon.name))
        for batch, history_len in cases or CASES:
            windows = cut_windows(text, batch, history_len + 2 * steps * NEW_TOKENS, rng)
            for drafter in DRAFTER_OPTIONS:
                for name, figures in compare(bench, drafter, windows).items():
                    cells = (f"{figure:.1f}" for figure in figures)
                    print_row(f"{batch} x {history_len}", drafter, name, *cells)
    click.echo("\nTimes are in microseconds. Every n-gram draft was the same from all.")


if __name__ == "__main__":
    main()
