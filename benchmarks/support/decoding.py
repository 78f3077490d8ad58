"""Replay traces in this process, for the benchmarks of the `suffix` drafter."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from benchmarks.support.common import wait_for_indexers
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.replay.engine import Proposer, replay
from ngramd.cli.replay.figures import Counts
from ngramd.cli.replay.settings import ReplaySettings
from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.segment.mapping import Segment

K: Final = 8
DEFAULT: Final = DraftOptions(drafter="suffix", namespace="benchmark")
FULL: Final = DraftOptions(drafter="suffix", namespace="benchmark", min_confidence=0)


def decode(
    proposer: Proposer,
    requests: Iterable[RecordedRequest],
    options: DraftOptions = FULL,
    concurrency: int = 1,
    k: int = K,
) -> Counts:
    settings = ReplaySettings(options, k, concurrency)
    return replay(proposer, requests, settings, lambda _finished: None).counts


def tokens_per_step(*counts: Counts) -> float:
    return sum(one.tokens for one in counts) / sum(one.steps for one in counts)


class TimedClient:
    """`steps` has each step's batch and ns. Prompts are indexed first, as in a prefill."""

    def __init__(self, client: Client, daemon_name: str) -> None:
        self.client = client
        self.finish = client.finish
        self.steps: list[tuple[int, int]] = []
        self._segment = Segment.attach(daemon_name)

    def open(self, prompt_tokens: Any, options: DraftOptions | None = None) -> int:
        request = self.client.open(prompt_tokens, options)
        self.client.propose([request], [[]], 0)
        wait_for_indexers(self._segment, pause_s=0)
        return request

    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> Any:
        began_ns = time.perf_counter_ns()
        drafts = self.client.propose(requests, new_tokens, k)
        drafts.tolist()
        if k:
            self.steps.append((len(requests), time.perf_counter_ns() - began_ns))
        return drafts


@contextlib.contextmanager
def new_daemon_client(workers: int = 2) -> Iterator[TimedClient]:
    """With an empty corpus."""
    with PrivateDaemon(workers) as daemon, Client.connect(daemon.name, None) as client:
        yield TimedClient(client, daemon.name)
