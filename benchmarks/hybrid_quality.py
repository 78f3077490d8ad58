"""Tokens per step of a stand-in draft head of 3 tokens, alone and merged with ngramd's drafts.

The daemon and the merge are real. Every request of a trace is stored in order, and steps are
counted in those that the head has guesses for. The merge starts each trace with no knowledge.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Final, TypeAlias

import click
import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.support.common import Figure, print_heading, print_row, report, traces_argument
from benchmarks.support.decoding import FULL
from benchmarks.support.heads import Guesses, HeadTrace, as_drafted, load_head_traces
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.integration.core.async_steps import Sampled
from ngramd.integration.core.merging import HybridStepRing
from ngramd.integration.distributed.async_broadcast import AsyncBroadcast
from ngramd.integration.distributed.transfers import HOST
from ngramd.shm import Client
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.log import logger

HEAD_LEN: Final = 3
POSITIONS: Final = 8

# This takes the response so far, its count of new tokens, and the head's tokens and confidences.
Drafter: TypeAlias = Callable[[list[int], int, NDArray[Any], NDArray[Any]], list[int]]


def count_steps(response: list[int], guesses: Guesses, draft: Drafter) -> int:
    """Decode one response. Its first token comes from the prefill, which is not counted."""
    truth, tokens, confidences = (
        np.pad([one], ((0, 0), (0, HEAD_LEN))) for one in (response, *guesses)
    )
    steps, done, new = 0, 1, 1
    while True:
        ahead = np.s_[:, done : done + HEAD_LEN]
        head = as_drafted(truth[ahead], tokens[ahead], confidences[ahead])
        drafted = draft(response[:done], new, *head)
        if done == len(response):
            return steps
        pairs = zip(drafted, response[done:-1], strict=False)
        new = 1 + int(np.cumprod([ours == right for ours, right in pairs]).sum())
        steps, done = steps + 1, done + new


class Hybrid:
    def __init__(self, client: EngineClient, k: int, has_confidences: bool) -> None:
        self._client, self._k, self._has_confidences = client, k, has_confidences
        self._broadcast = AsyncBroadcast(None, (1, k), HOST, True, None)
        self.ring = HybridStepRing(client, self._broadcast, HOST, 1, logger, HEAD_LEN)

    @contextlib.contextmanager
    def serving(self, request: RecordedRequest) -> Iterator[Drafter]:
        prompt = request.prompt
        handle = self._client.open(prompt, FULL)

        def draft(response: list[int], new: int, *head: NDArray[Any]) -> list[int]:
            words = torch.tensor([len(prompt) + len(response), *response[-new:], new]).int()
            verified = self._k if len(response) > 1 else 0
            with self.ring.beside_head(HEAD_LEN):
                self.ring.step(
                    Sampled(words[:-1], words[-1:], new, verified), [0], [handle], self._k
                )
            tokens, confidences = map(torch.from_numpy, head)
            self.ring.merge(tokens, confidences if self._has_confidences else None)
            return list(self._broadcast.tokens(1)[0].tolist())

        yield draft
        self._client.finish(handle)


def rate_of_head(trace: HeadTrace) -> float:
    def draft(_response: list[int], _new: int, tokens: NDArray[Any], _: Any) -> list[int]:
        return list(tokens[0])

    counted = ((trace.requests[index].response, own) for index, own in trace.guesses.items())
    return _count_tokens(trace) / sum(count_steps(*one, draft) for one in counted)


def rate_of_hybrid(trace: HeadTrace, k: int, has_confidences: bool = True) -> float:
    steps = 0
    with (
        PrivateDaemon(1) as daemon,
        Client.connect(daemon.name, None) as storing,
        EngineClient.start(daemon.name, None, logger, None, needs_daemon=True) as client,
    ):
        hybrid = Hybrid(client, k, has_confidences)
        for index, request in enumerate(trace.requests):
            if index in trace.guesses:
                with hybrid.serving(request) as draft:
                    steps += count_steps(request.response, trace.guesses[index], draft)
            else:
                handle = storing.open(request.prompt, FULL)
                storing.propose([handle], [request.response], 0)
                storing.finish(handle)
        hybrid.ring.close()
    return _count_tokens(trace) / steps


def _count_tokens(trace: HeadTrace) -> int:
    return sum(len(trace.requests[index].response) - 1 for index in trace.guesses)


@click.command(help=__doc__)
@traces_argument
@click.option(
    "--json", "as_json", is_flag=True, help=f"Print only the head and {POSITIONS} positions."
)
def main(traces: Path, as_json: bool) -> None:
    loaded = load_head_traces(traces)
    alone = {name: rate_of_head(trace) for name, trace in loaded.items()}
    if as_json:
        rates = {name: rate_of_hybrid(trace, POSITIONS) for name, trace in loaded.items()}
        both = {
            name: {"head": round(alone[name], 4), "hybrid": round(rates[name], 4)} for name in alone
        }
        click.echo(json.dumps(both))
        return
    print_heading("", *loaded, "mean")
    _print_rates("the head alone", list(alone.values()))
    gains = {}
    for has_confidences in (True, False):
        for k in (HEAD_LEN, POSITIONS, 32):
            rates = {name: rate_of_hybrid(loaded[name], k, has_confidences) for name in loaded}
            blind = "" if has_confidences else ", and the head gives no confidences"
            _print_rates(f"both, {k} positions{blind}", list(rates.values()))
            gains[k, has_confidences] = [rates[name] / alone[name] for name in loaded]
    click.echo()
    report(
        [
            Figure(
                "8 positions over the head", geometric_mean(gains[POSITIONS, True]), lowest=1.27
            ),
            Figure("the same on the worst trace", min(gains[POSITIONS, True]), lowest=1),
            Figure("3 positions, on the worst trace", min(gains[HEAD_LEN, True]), lowest=0.995),
            Figure("the same with no confidences", min(gains[HEAD_LEN, False]), lowest=0.995),
        ]
    )


def _print_rates(title: str, rates: list[float]) -> None:
    print_row(title, *(f"{rate:.3f}" for rate in (*rates, geometric_mean(rates))))


if __name__ == "__main__":
    main()
