"""Time a paced step with trees and their masks, beside our chains and SGLang's own corpus.

Then measure what each drafter holds in memory after the same traffic, on a host with 8 ranks.
"""

import contextlib
import dataclasses
import gc
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final

import click
import numpy as np
import psutil

from benchmarks.peers.sglang_peer import SglangCorpus, Trees, load_library
from benchmarks.support.common import Figure, print_heading, print_row, report, traces_argument
from benchmarks.support.decoding import FULL
from benchmarks.support.mixed_traffic import Engine, Text, endlessly, load_mix
from benchmarks.support.stepping import PAUSE_S
from ngramd.cli.replay.engine import count_accepted
from ngramd.integration.sglang.masks import unpack_masked
from ngramd.shm import Client
from ngramd.shm.admin.private_daemon import PrivateDaemon

BATCH: Final = 32
NODES: Final = 12
RANKS: Final = 8
CHAINS, TREES, SGLANG = DRAFTERS = ("our chains", "our trees, with masks", "SGLang's corpus")
_ROUNDS: Final = 30
_STEPS_PER_ROUND: Final = 50
_WARM_UP_STEPS: Final = 600  # Our corpus is mapped when it is first used.


class MaskedClient:
    """A client whose steps end in SGLang's form."""

    def __init__(self, client: Client) -> None:
        self._client, self.open, self.finish = client, client.open, client.finish

    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> Trees:
        batch, nodes = len(requests), k + 1
        trees = unpack_masked(self._client.propose(requests, new_tokens, k))
        tokens = np.ndarray((batch, nodes), np.int64, trees)
        return Trees(tokens, np.ndarray((batch, nodes, nodes), np.uint8, trees, tokens.nbytes))


class TreeEngine(Engine):
    def propose(self) -> tuple[list[list[int]], int]:
        """Return each tree's right path."""
        client: Any = self._client
        handles = [one.handle for one in self.rows]
        new_tokens = [one.new_tokens for one in self.rows]
        began_ns = time.perf_counter_ns()
        trees = client.propose(handles, new_tokens, self._k)
        elapsed_ns = time.perf_counter_ns() - began_ns
        paths = []
        for one, draft, links in zip(
            self.rows, trees.tolist(), trees.parents.tolist(), strict=True
        ):
            expected = one.tokens[one.length : one.length + self._k].tolist()
            paths.append(expected[: count_accepted(draft, links, expected)])
        return paths, elapsed_ns


@contextlib.contextmanager
def new_engine(drafter: str, texts: Sequence[Text]) -> Iterator[Engine]:
    options = dataclasses.replace(FULL, tree=drafter != CHAINS)
    with contextlib.ExitStack() as resources:
        proposer: Any
        if drafter == SGLANG:
            proposer = resources.enter_context(contextlib.closing(SglangCorpus(NODES)))
        else:
            daemon = resources.enter_context(PrivateDaemon(2))
            client = resources.enter_context(Client.connect(daemon.name))
            proposer = MaskedClient(client) if options.tree else client
        kind = TreeEngine if options.tree else Engine
        yield kind(proposer, endlessly(texts), BATCH, options, NODES)


def time_steps(texts: Sequence[Text]) -> dict[str, tuple[float, ...]]:
    """Each drafter's median and p99 µs, and its tokens per step. They take turns."""
    times_ns: dict[str, list[int]] = {drafter: [] for drafter in DRAFTERS}
    with contextlib.ExitStack() as resources:
        engines = {name: resources.enter_context(new_engine(name, texts)) for name in DRAFTERS}
        for engine in engines.values():
            for _ in range(_WARM_UP_STEPS):
                engine.step(PAUSE_S)
        gc.freeze()
        for _ in range(_ROUNDS):
            for name, engine in engines.items():
                times_ns[name] += [engine.step(PAUSE_S)[1] for _ in range(_STEPS_PER_ROUND)]
    return {
        name: (*np.percentile(times_ns[name], [50, 99]) / 1000, one.tokens / one.row_steps)
        for name, one in engines.items()
    }


def measure_memory(drafter: str, texts: Sequence[Text]) -> tuple[int, int]:
    """In a new process: the bytes that it gains, and those of the daemon. Shared pages count once.

    The traffic is as much as was timed.
    """
    rank = psutil.Process()
    before_bytes = rank.memory_full_info().pss
    with new_engine(drafter, texts) as engine:
        for _ in range(_WARM_UP_STEPS + _ROUNDS * _STEPS_PER_ROUND):
            engine.step(0)
        daemon = sum(child.memory_full_info().pss for child in rank.children(recursive=True))
        return rank.memory_full_info().pss - before_bytes, daemon


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    texts = load_mix(traces)
    load_library()
    results = time_steps(texts)
    print_heading(f"{BATCH} requests, {NODES} nodes", "median µs", "p99", "tokens per step")
    for name, (median, tail, rate) in results.items():
        print_row(name, f"{median:,.0f}", f"{tail:,.0f}", f"{rate:.3f}")
    click.echo()
    print_heading("MiB", "in a rank that drafts", "in the daemon", f"at TP {RANKS}")
    totals = {}
    for name, drafting_ranks in ((TREES, 1), (SGLANG, RANKS)):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            rank, daemon = fresh.apply(measure_memory, (name, texts))
        totals[name] = drafting_ranks * rank + daemon
        print_row(name, *(f"{size >> 20:,}" for size in (rank, daemon, totals[name])))
    click.echo()
    report(
        [
            Figure("a step with trees, over chains", results[TREES][0] / results[CHAINS][0], 1.5),
            Figure("the same, over SGLang's corpus", results[TREES][0] / results[SGLANG][0]),
            Figure(f"memory at TP {RANKS}, over SGLang's", totals[TREES] / totals[SGLANG]),
        ]
    )


if __name__ == "__main__":
    main()
