"""Time a whole step, `client.propose(...).tolist()`, beside vLLM's own proposer."""

import gc
import marshal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.common import (
    await_indexing,
    cut_windows,
    load_text,
    print_heading,
    print_row,
    traces_argument,
)
from benchmarks.vllm_peer import new_vllm_proposer
from ngramd.shm import Client, DraftOptions
from ngramd.shm.launch import PrivateDaemon
from ngramd.shm.segment import Segment

OPTIONS: Final = DraftOptions(prompt_lookup_min=5, prompt_lookup_max=15)
K: Final = 15
NEW_TOKENS: Final = 2
STEPS_PER_ROUND: Final = 50  # Few enough for a history to keep near its stated length.
# The shortest and longest sleep between steps. In the last mode no worker can wake ahead.
PAUSES_S: Final = {"back to back": (0, 0), "paced": (0.005, 0.005), "irregular": (0.001, 0.009)}
TIMES: Final = ("vLLM median", "p99", "ngramd median", "p99")

Rows = list[list[int]]


class Case(NamedTuple):
    batch: int
    history_len: int
    target_speedups: tuple[float, float]  # Back to back, and paced.


CASES: Final = (
    Case(1, 550, (3, 1.2)),
    Case(32, 2048, (6, 2.5)),
    Case(256, 2048, (7, 5)),
    Case(64, 32 * 1024, (40, 20)),
    Case(8, 128 * 1024, (80, 15)),
)


class Round(NamedTuple):
    """One batch of requests: their prompts, followed by what each step adds to them."""

    windows: NDArray[np.int32]
    history_len: int
    pauses_s: list[float]  # Before each step.

    def run(self, prepare: Callable[[], None], step: Callable[[Rows], Rows]) -> "Timings":
        starts = range(self.history_len, self.windows.shape[1], NEW_TOKENS)
        steps = [self.windows[:, start : start + NEW_TOKENS].tolist() for start in starts]
        timings = Timings([], [])
        for new_tokens, pause_s in zip(steps, self.pauses_s, strict=True):
            prepare()
            if pause_s:
                time.sleep(pause_s)
            began_ns = time.perf_counter_ns()
            drafts = step(new_tokens)
            timings.elapsed_ns.append(time.perf_counter_ns() - began_ns)
            # Packed and dropped: an engine does not keep old drafts on its heap either.
            timings.drafts.append(marshal.dumps(drafts, 2))
            del drafts
        return timings


class Timings(NamedTuple):
    elapsed_ns: list[int]
    drafts: list[bytes]


def plan_round(
    text: NDArray[np.int32], case: Case, pauses_s: tuple[float, float], rng: np.random.Generator
) -> Round:
    windows = cut_windows(text, case.batch, case.history_len + STEPS_PER_ROUND * NEW_TOKENS, rng)
    return Round(windows, case.history_len, rng.uniform(*pauses_s, STEPS_PER_ROUND).tolist())


def time_ngramd(client: Client, segment: Segment, round_: Round) -> Timings:
    requests = [client.open(row[: round_.history_len], OPTIONS) for row in round_.windows]
    await_indexing(client, segment, requests)  # As a prefill would. prompt_cost.py times this.
    timings = round_.run(lambda: None, lambda new: client.propose(requests, new, K).tolist())
    for request in requests:
        client.finish(request)
    return timings


def time_vllm(round_: Round) -> Timings:
    batch, width = round_.windows.shape
    lookup = (OPTIONS.prompt_lookup_min, OPTIONS.prompt_lookup_max)
    proposer = new_vllm_proposer(*lookup, K, max_model_len=width + K, max_num_seqs=batch)
    lengths = np.full(batch, round_.history_len, np.int32)

    def grow_histories() -> None:  # vLLM's model runner does this, so it is not timed.
        lengths[:] += NEW_TOKENS

    return round_.run(grow_histories, lambda new: proposer.propose(K, new, lengths, round_.windows))


def compare(client: Client, segment: Segment, rounds: Sequence[Round]) -> NDArray[np.float64]:
    """Return the median and p99 in microseconds: a row for vLLM, and one for ngramd."""
    vllm_ns: list[int] = []
    ngramd_ns: list[int] = []
    for round_ in rounds:
        theirs, ours = time_vllm(round_), time_ngramd(client, segment, round_)
        if ours.drafts != theirs.drafts:
            raise click.ClickException("ngramd and vLLM gave different drafts")
        vllm_ns += theirs.elapsed_ns
        ngramd_ns += ours.elapsed_ns
    return np.array([np.percentile(times, [50, 99]) / 1000 for times in (vllm_ns, ngramd_ns)])


@click.command(help=__doc__)
@traces_argument
@click.option("--workers", default=2, show_default=True)
@click.option("--rounds", default=10, show_default=True, help=f"Of {STEPS_PER_ROUND} steps each.")
def main(traces: Path, workers: int, rounds: int) -> None:
    text = load_text(traces)
    rng = np.random.default_rng(0)
    missed = 0
    with PrivateDaemon(workers) as daemon, Client.connect(daemon.name, deadline_ms=None) as client:
        segment = Segment.attach(daemon.name)
        new_vllm_proposer(1, 1, 1, 1, 1)  # Imports torch.
        gc.freeze()  # As vLLM does, or collections of start-up objects would fill both tails.
        print_heading("requests x history", "mode", *TIMES, "speed-up", "target")
        for mode, (name, pauses_s) in enumerate(PAUSES_S.items()):
            for case in CASES:
                work = [plan_round(text, case, pauses_s, rng) for _ in range(rounds)]
                times_us = compare(client, segment, work)
                speedup = times_us[0, 0] / times_us[1, 0]
                target = (*case.target_speedups, 0)[mode]
                missed += speedup < target
                cells = [f"{figure:.1f}" for figure in (*times_us.flat, speedup)]
                print_row(f"{case.batch} x {case.history_len}", name, *cells, target or "none")
    click.echo("\nTimes are in microseconds. Every draft was the same from both.")
    if missed:
        raise click.ClickException(f"{missed} speed-up(s) fell short of the target")


if __name__ == "__main__":
    main()
