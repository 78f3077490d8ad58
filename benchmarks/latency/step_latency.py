"""Time a whole step beside vLLM's own proposer: through a `Client`, and through the V1 adapter."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.latency.rounds import (
    LOOKUP,
    STEPS_PER_ROUND,
    K,
    Round,
    Timings,
    compare,
    plan_round,
)
from benchmarks.support.common import (
    await_indexing,
    load_text,
    print_heading,
    print_row,
    traces_argument,
    wait_for_indexers,
)
from benchmarks.support.stand_in_runner import RequestState, StandInRunner, new_vllm_config
from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.limits import HISTORY_LEN_MAX
from ngramd.shm.segment.mapping import Segment

# The shortest and longest sleep between steps. In the last mode no worker can wake ahead.
PAUSES_S: Final = {"back to back": (0, 0), "paced": (0.005, 0.005), "irregular": (0.001, 0.009)}


class Case(NamedTuple):
    batch: int
    history_len: int
    target_speedups: tuple[float, float, float]  # For each mode; 0 is no target.
    rounds_share: float = 1


CLIENT_CASES: Final = (
    Case(1, 550, (4.5, 1.8, 0)),
    Case(32, 2048, (9, 3.75, 0)),
    Case(256, 2048, (10.5, 7.5, 0)),
    Case(64, 32 * 1024, (60, 30, 0)),
    Case(8, 128 * 1024, (120, 22.5, 0)),
    Case(512, 128 * 1024, (0, 0, 0), rounds_share=0.2),
)
ADAPTER_CASES: Final = (Case(32, 2048, (4, 0, 0)), Case(64, 32 * 1024, (25, 0, 0)))


def time_client(client: Client, segment: Segment, round_: Round) -> Timings:
    lookup: dict[str, Any] = LOOKUP
    options = DraftOptions(**lookup)
    requests = [client.open(row[: round_.history_len], options) for row in round_.windows]
    await_indexing(client, segment, requests)  # As a prefill would. prompt_cost.py times this.
    timings = round_.run(lambda new, _lengths: client.propose(requests, new, K).tolist())
    for request in requests:
        client.finish(request)
    return timings


def time_adapter(runner: StandInRunner, segment: Segment, round_: Round) -> Timings:
    tokens, prompt_len = round_.windows, round_.history_len - 1
    runner.input_batch.req_ids = ids = [f"request-{row}" for row in range(len(tokens))]
    runner.requests.update({request_id: RequestState([], prompt_len) for request_id in ids})
    first_tokens = tokens[:, prompt_len : round_.history_len].tolist()
    runner.drafter.propose(first_tokens, np.full(len(ids), round_.history_len, np.int32), tokens)
    wait_for_indexers(segment)
    timings = round_.run(lambda new, lengths: runner.drafter.propose(new, lengths, tokens))
    runner.requests.clear()
    return timings


def print_table(
    title: str,
    time_ours: Callable[[Round], Timings],
    cases: tuple[Case, ...],
    text: NDArray[np.int32],
    rounds: int,
) -> int:
    """Return how many speed-ups fell short of their targets."""
    rng = np.random.default_rng(0)
    missed = 0
    click.echo(f"{title}\n")
    times = ("vLLM median", "p99", "ngramd median", "p99")
    print_heading("requests x history", "mode", *times, "speed-up", "target")
    for mode, (name, pauses_s) in enumerate(PAUSES_S.items()):
        for batch, history_len, targets, rounds_share in cases:
            count = math.ceil(rounds * rounds_share)
            work = [plan_round(text, batch, history_len, pauses_s, rng) for _ in range(count)]
            times_us = compare(time_ours, work)
            speedup = times_us[0] / times_us[2]
            missed += speedup < targets[mode]
            cells = [f"{figure:.1f}" for figure in (*times_us, speedup)]
            print_row(f"{batch} x {history_len}", name, *cells, targets[mode] or "")
    click.echo()
    return missed


@click.command(help=__doc__)
@traces_argument
@click.option("--workers", default=2, show_default=True)
@click.option("--rounds", default=10, show_default=True, help=f"Of {STEPS_PER_ROUND} steps each.")
def main(traces: Path, workers: int, rounds: int) -> None:
    text = load_text(traces)
    with PrivateDaemon(workers) as daemon:
        segment = Segment.attach(daemon.name)
        with Client.connect(daemon.name, deadline_ms=None) as client:
            timer = functools.partial(time_client, client, segment)
            missed = print_table("client.propose(...).tolist()", timer, CLIENT_CASES, text, rounds)
        options = {"name": daemon.name, "deadline_ms": None, **LOOKUP}
        batch_max = max(case.batch for case in ADAPTER_CASES)
        runner = StandInRunner(new_vllm_config(options, K, batch_max, HISTORY_LEN_MAX))
        timer = functools.partial(time_adapter, runner, segment)
        missed += print_table("VllmProposer.propose(...)", timer, ADAPTER_CASES, text, rounds)
    click.echo("Times are in microseconds. Every draft was the same from both.")
    if missed:
        raise click.ClickException(f"{missed} speed-up(s) fell short of the target")


if __name__ == "__main__":
    main()
