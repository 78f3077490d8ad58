"""Time the `suffix` drafter's paced steps on real traffic, beside vLLM's CPU proposer."""

import gc
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.peers.vllm_peer import new_vllm_proposer
from benchmarks.support.common import (
    Figure,
    print_heading,
    print_row,
    report,
    running_daemon,
    traces_argument,
    workers_cpu_ns,
)
from benchmarks.support.decoding import K
from benchmarks.support.mixed_traffic import Engine, Text, endlessly, load_mix
from benchmarks.support.stepping import PAUSE_S
from ngramd.shm import Client

STEPS: Final = {1: 3000, 32: 1000, 256: 400}  # For each size of batch.
SPEEDUP_MIN: Final = 2.5
_STEPS_PER_ROUND: Final = 50
_WARM_UP_S: Final = 5  # The corpus is mapped when it is first used.


class Result(NamedTuple):
    our_us: NDArray[np.float64]
    vllm_us: NDArray[np.float64]
    worker_cores: float
    tokens_per_step: float


def measure(texts: Sequence[Text], batch: int, steps: int) -> Result:
    """The two take turns: vLLM is given the histories of each round that we have just decoded."""
    width = max(len(text.tokens) for text in texts) + K
    vllm, rows = new_vllm_proposer(2, 8, K, width, batch), np.zeros((batch, width), np.int32)
    our_ns: list[int] = []
    vllm_ns: list[int] = []
    cpu_ns = wall_ns = 0
    with running_daemon(2) as name, Client.connect(name) as client:
        engine = Engine(client, endlessly(texts), batch)
        warm_s = time.monotonic() + _WARM_UP_S
        while time.monotonic() < warm_s:
            engine.step(PAUSE_S)
        gc.freeze()  # As vLLM does.
        for _ in range(steps // _STEPS_PER_ROUND):
            round_ = []
            cpu_ns, wall_ns = cpu_ns - workers_cpu_ns(name), wall_ns - time.monotonic_ns()
            for _ in range(_STEPS_PER_ROUND):
                engine.refill()
                round_.append([(one.tokens, one.length, one.new_tokens) for one in engine.rows])
                our_ns.append(engine.step(PAUSE_S)[1])
            cpu_ns, wall_ns = cpu_ns + workers_cpu_ns(name), wall_ns + time.monotonic_ns()
            vllm_ns += _time_vllm(vllm, rows, round_)
    rate = engine.tokens / engine.row_steps
    return Result(np.divide(our_ns, 1000), np.divide(vllm_ns, 1000), cpu_ns / wall_ns, rate)


def _time_vllm(vllm: Any, rows: NDArray[np.int32], round_: list[list[Any]]) -> list[int]:
    held: list[Any] = [None] * len(rows)
    times_ns = []
    for step in round_:
        for row, (tokens, _, _) in enumerate(step):
            if held[row] is not tokens:
                rows[row, : len(tokens)] = held[row] = tokens
        lengths = np.array([length for _, length, _ in step], np.int32)
        time.sleep(PAUSE_S)
        new_tokens = [new for _, _, new in step]
        began_ns = time.perf_counter_ns()
        vllm.propose(K, new_tokens, lengths, rows)
        times_ns.append(time.perf_counter_ns() - began_ns)
    return times_ns


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    texts, figures = load_mix(traces), []
    print_heading(
        "requests", "ngramd µs", "p99", "vLLM µs", "p99", "workers' cores", "tokens per step"
    )
    for batch, steps in STEPS.items():
        ours, theirs, cores, rate = measure(texts, batch, steps)
        times = [f"{np.percentile(us, q):,.0f}" for us in (ours, theirs) for q in (50, 99)]
        print_row(batch, *times, f"{cores:.2f}", f"{rate:.3f}")
        speedup = float(np.median(theirs) / np.median(ours))
        figures.append(Figure(f"speed-up at {batch} request(s)", speedup, lowest=SPEEDUP_MIN))
    click.echo()
    report(figures)


if __name__ == "__main__":
    main()
