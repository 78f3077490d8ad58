"""Engines that are only a formula for a step's time, around the real client and a real daemon."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, TypeAlias

from benchmarks.engine.devices import noise
from ngramd.cli.replay.engine import count_accepted
from ngramd.shm import DraftOptions
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.client.governor.verifier import Verifier

K: Final = 8
# A step's seconds for so many requests and drafted tokens. Beside these, asking takes no time.
Engine: TypeAlias = Callable[[int, int], float]
ENGINES: Final[dict[str, Engine]] = {
    "memory-bound": lambda batch, drafted: 10 + (batch + drafted) / 200,
    "a roofline, padded to 8": lambda batch, drafted: math.hypot(10, -(batch + drafted) // 8 / 2),
    "in between": lambda batch, drafted: 10 + (batch + drafted) / 4,
    "20% for any draft": lambda batch, drafted: (
        (10 + (batch + drafted) / 4) * (1 + (drafted > 0) / 5)
    ),
    "compute-bound": lambda batch, drafted: 10 + 5 * (batch + drafted),
}
# With None nothing is drafted.
FIXED_SETTINGS: Final = (None, 0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

Request: TypeAlias = tuple[Any, list[int]]  # A prompt and its response.


class Step(NamedTuple):
    batch: int
    drafted: int
    gained: int


def speed(steps: Sequence[Step], engine: Engine) -> float:
    return sum(step.gained for step in steps) / sum(engine(*step[:2]) for step in steps)


@dataclass
class _Running:
    handle: int
    response: list[int]
    position: int = 1
    gained: int = 1


class Simulation:
    """With an `engine`, its times reach the governor. Without, the `setting` is fixed."""

    def __init__(
        self,
        daemon: str,
        setting: float | None = 0.0,
        engine: Engine | None = None,
        seed: int = 0,
        tree: bool = False,
        verifier: Verifier | None = Verifier(),  # noqa: B008
    ) -> None:
        verifier = verifier if engine else None
        self.client = EngineClient.start(daemon, None, logging.getLogger("ngramd"), verifier, True)
        self.governor = self.client._attachment.state.owner.governor
        self._options = DraftOptions(drafter="suffix", min_confidence=setting or 0, tree=tree)
        self._k = 0 if setting is None else K
        self._engine, self._noise = engine, noise(seed)

    def run(
        self, requests: Sequence[Request], batch: int, length: int, in_steps: bool = False
    ) -> list[Step]:
        """Keep `batch` requests in flight for `length` tokens each on average, or steps."""
        waiting, steps, owed = itertools.cycle(requests), [], batch * length
        running: list[_Running] = []
        elapsed_s = 0.0
        while owed > 0:
            for prompt, response in itertools.islice(waiting, batch - len(running)):
                running.append(_Running(self.client.open(prompt, self._options), response))
            handles = [one.handle for one in running]
            tokens = [one.response[one.position - one.gained : one.position] for one in running]
            if steps:
                self.client.describe_step(steps[-1].batch, steps[-1].drafted)
                self.client.assume_times(elapsed_s)
            proposed = self.client.propose(handles, tokens, self._k)
            drafts = proposed.tolist()
            parents = proposed.parents.tolist() if self._options.tree else [None] * batch
            gained = sum(map(_verify, running, drafts, parents))
            steps.append(Step(batch, sum(map(len, drafts)), gained))
            owed -= batch if in_steps else steps[-1].gained
            if self._engine:
                elapsed_s = self._engine(*steps[-1][:2]) * next(self._noise)
            for one in running:
                if owed <= 0 or one.position == len(one.response):
                    self.client.finish(one.handle)
            running = [one for one in running if one.position < len(one.response)]
        return steps

    def __enter__(self) -> "Simulation":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.client.close()


def run_fixed(
    daemon: str,
    samples: Sequence[Sequence[Request]],
    batch: int,
    tokens_each: int,
    tree: bool = False,
) -> list[list[Step]]:
    """The steps of each fixed setting. They are the same on every engine."""
    runs = []
    for setting in FIXED_SETTINGS:
        with Simulation(daemon, setting, tree=tree) as fixed:
            runs.append([step for one in samples for step in fixed.run(one, batch, tokens_each)])
    return runs


def over_the_best(steps: Sequence[Step], fixed: Sequence[Sequence[Step]], engine: Engine) -> float:
    return speed(steps, engine) / max(speed(run, engine) for run in fixed)


def _verify(request: _Running, draft: list[int], parents: list[int] | None) -> int:
    expected = request.response[request.position : request.position + len(draft) + 1]
    request.gained = count_accepted(draft, parents, expected[:-1]) + 1
    request.position += request.gained
    return request.gained
