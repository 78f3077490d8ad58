"""A batch of requests that takes one timed step after another, over real text."""

import time
from collections.abc import Callable
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from benchmarks.latency.rounds import NEW_TOKENS, K
from benchmarks.support.common import await_indexing, cut_windows
from ngramd.shm import Client, DraftOptions
from ngramd.shm.segment.mapping import Segment

NGRAM: Final = DraftOptions(drafter="ngram")
PAUSE_S: Final = 0.005


class Stepper:
    def __init__(
        self,
        client: Client,
        daemon_name: str,
        text: NDArray[np.int32],
        shape: tuple[int, int],
        steps: int,
        options: DraftOptions = NGRAM,
    ) -> None:
        """`shape` is the batch and the prompts' length."""
        batch, prompt_len = shape
        rng = np.random.default_rng(0)
        windows = cut_windows(text, batch, prompt_len + steps * NEW_TOKENS, rng)
        self.client = client
        self.requests = [client.open(row[:prompt_len], options) for row in windows]
        self._steps = iter(np.split(windows[:, prompt_len:], steps, axis=1))
        await_indexing(client, Segment.attach(daemon_name), self.requests)

    def next_tokens(self) -> Any:
        return next(self._steps).tolist()

    def step_ns(self) -> int:
        client, requests, new_tokens = self.client, self.requests, self.next_tokens()
        began_ns = time.perf_counter_ns()
        client.propose(requests, new_tokens, K).tolist()
        return time.perf_counter_ns() - began_ns

    def run(
        self, steps: int, pause_s: float, between: Callable[[int], None] | None = None
    ) -> list[int]:
        """`between` is called before each pause, with the step's number."""
        times_ns = []
        for number in range(steps):
            if between:
                between(number)
            if pause_s:
                time.sleep(pause_s)
            times_ns.append(self.step_ns())
        return times_ns

    def finish(self) -> None:
        for request in self.requests:
            self.client.finish(request)
