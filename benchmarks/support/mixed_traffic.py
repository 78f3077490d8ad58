"""An engine's batch over a mix of traces: requests open, take steps and finish as they go."""

import itertools
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.support.common import await_indexing
from benchmarks.support.decoding import FULL, K
from ngramd.cli.logs.traces import read_trace
from ngramd.cli.replay.engine import count_accepted
from ngramd.shm import Client, DraftOptions
from ngramd.shm.segment.mapping import Segment

MIX: Final = ("rag", "agent_tau", "codeedit")


class Text(NamedTuple):
    tokens: NDArray[np.int32]  # A prompt, and then its response.
    prompt_len: int


def load_mix(traces: Path) -> list[Text]:
    """The traces take turns, for as long as the shortest lasts."""
    samples = [list(read_trace(traces / f"{name}.jsonl")) for name in MIX]
    for requests in samples:
        random.Random(0).shuffle(requests)
    return [
        Text(np.concatenate([one.prompt, np.array(one.response, np.int32)]), len(one.prompt))
        for one in itertools.chain.from_iterable(zip(*samples, strict=False))
    ]


def endlessly(texts: Sequence[Text]) -> Iterator[Text]:
    """Each pass has ids of its own, or the corpus would know every response by heart."""
    id_count = 1 + max(int(text.tokens.max()) for text in texts)
    for number in itertools.count():
        for tokens, prompt_len in texts:
            yield Text(tokens + number * id_count, prompt_len)


class Running:
    def __init__(self, handle: int, text: Text) -> None:
        self.handle, self.tokens = handle, text.tokens
        self.length = text.prompt_len + 1  # The prefill gives the first token.
        self.new_tokens: list[int] = self.tokens[text.prompt_len : self.length].tolist()

    def verify(self, draft: list[int]) -> None:
        expected = self.tokens[self.length : self.length + len(draft) + 1].tolist()
        self.new_tokens = expected[: count_accepted(draft, None, expected[:-1]) + 1]
        self.length += len(self.new_tokens)


class Engine:
    """Each step is `refill`, a pause that stands for the forward pass, and `step`."""

    def __init__(
        self,
        client: Client,
        texts: Iterator[Text],
        batch: int,
        options: DraftOptions = FULL,
        k: int = K,
    ) -> None:
        self._client, self._texts, self._options, self._k = client, texts, options, k
        self.rows = [self._open() for _ in range(batch)]
        self.tokens = self.row_steps = 0

    def prefill(self, segment: Segment) -> None:
        """Wait until the prompts are indexed, as they would be during their forward passes."""
        for one in self.rows:
            await_indexing(self._client, segment, [one.handle])

    def refill(self) -> None:
        """Give a new request to each row whose response is complete."""
        for row, one in enumerate(self.rows):
            if one.length >= len(one.tokens):
                self._client.finish(one.handle)
                self.rows[row] = self._open()

    def propose(self) -> tuple[list[list[int]], int]:
        """Return the drafts, and the ns that they took."""
        client, handles = self._client, [one.handle for one in self.rows]
        new_tokens = [one.new_tokens for one in self.rows]
        began_ns = time.perf_counter_ns()
        drafts = client.propose(handles, new_tokens, self._k).tolist()
        return drafts, time.perf_counter_ns() - began_ns

    def verify(self, drafts: list[list[int]]) -> None:
        for one, draft in zip(self.rows, drafts, strict=True):
            one.verify(draft)
            self.tokens += len(one.new_tokens)
        self.row_steps += len(drafts)

    def step(self, pause_s: float) -> tuple[list[list[int]], int]:
        self.refill()
        time.sleep(pause_s)
        drafts, elapsed_ns = self.propose()
        self.verify(drafts)
        return drafts, elapsed_ns

    def _open(self) -> Running:
        text = next(self._texts)
        return Running(self._client.open(text.tokens[: text.prompt_len], self._options), text)
