"""Time one batch's steps in vLLM's proposer and in ours, and check that the drafts agree."""

import gc
import marshal
import time
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.peers.vllm_peer import new_vllm_proposer
from benchmarks.support.common import cut_windows

LOOKUP: Final = {"prompt_lookup_min": 5, "prompt_lookup_max": 15}
K: Final = 15
NEW_TOKENS: Final = 2
STEPS_PER_ROUND: Final = 50  # Few enough for a history to keep near its stated length.

Rows = list[list[int]]


class Timings(NamedTuple):
    elapsed_ns: list[int]
    drafts: list[bytes]


class Round(NamedTuple):
    """One batch of requests: their prompts, followed by what each step adds to them."""

    windows: NDArray[np.int32]
    history_len: int
    pauses_s: list[float]  # Before each step.

    def run(self, step: Callable[[Rows, NDArray[np.int32]], Rows]) -> Timings:
        """`step` gets the new tokens, and the lengths of the histories with them."""
        starts = range(self.history_len, self.windows.shape[1], NEW_TOKENS)
        steps = [self.windows[:, start : start + NEW_TOKENS].tolist() for start in starts]
        lengths = np.full(len(self.windows), self.history_len, np.int32)
        timings = Timings([], [])
        for new_tokens, pause_s in zip(steps, self.pauses_s, strict=True):
            lengths += NEW_TOKENS
            if pause_s:
                time.sleep(pause_s)
            began_ns = time.perf_counter_ns()
            drafts = step(new_tokens, lengths)
            timings.elapsed_ns.append(time.perf_counter_ns() - began_ns)
            # Packed and dropped: an engine does not keep old drafts on its heap either.
            timings.drafts.append(marshal.dumps(drafts, 2))
            del drafts
        return timings


def plan_round(
    text: NDArray[np.int32],
    batch: int,
    history_len: int,
    pauses_s: tuple[float, float],
    rng: np.random.Generator,
) -> Round:
    windows = cut_windows(text, batch, history_len + STEPS_PER_ROUND * NEW_TOKENS, rng)
    return Round(windows, history_len, rng.uniform(*pauses_s, STEPS_PER_ROUND).tolist())


def compare(time_ours: Callable[[Round], Timings], rounds: Iterable[Round]) -> list[float]:
    """Return vLLM's median and p99, and then ours, in microseconds."""
    vllm_ns: list[int] = []
    our_ns: list[int] = []
    for round_ in rounds:
        theirs, ours = _time_vllm(round_), time_ours(round_)
        if ours.drafts != theirs.drafts:
            raise click.ClickException("ngramd and vLLM gave different drafts")
        vllm_ns += theirs.elapsed_ns
        our_ns += ours.elapsed_ns
    return [float(np.percentile(times, q)) / 1000 for times in (vllm_ns, our_ns) for q in (50, 99)]


def _time_vllm(round_: Round) -> Timings:
    batch, width = round_.windows.shape
    lookup_min, lookup_max = LOOKUP.values()
    proposer = new_vllm_proposer(lookup_min, lookup_max, K, width + K, batch)
    gc.freeze()  # As vLLM does, or collections of start-up objects would fill both tails.
    return round_.run(lambda new, lengths: proposer.propose(K, new, lengths, round_.windows))
