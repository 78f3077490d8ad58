"""Engines that are only a formula for a step's time, around the real client and a real daemon."""

import itertools
import logging
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

from benchmarks.engine.devices import Step, noise
from ngramd.cli.replay.engine import count_accepted
from ngramd.shm import DraftOptions
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.client.governor.verifier import Verifier

K: Final = 8
Engine: TypeAlias = Callable[[Step], float]  # It gives a step's seconds. Asking takes no time.


def count_tokens(step: Step) -> int:
    return step.batch + step.verified + step.prefill_tokens


ENGINES: Final[dict[str, Engine]] = {
    "memory-bound": lambda step: 10 + count_tokens(step) / 200,
    "a roofline, padded to 8": lambda step: math.hypot(10, -count_tokens(step) // 8 / 2),
    "in between": lambda step: 10 + count_tokens(step) / 4,
    "20% for any draft": lambda step: (10 + count_tokens(step) / 4) * (1 + (step.verified > 0) / 5),
    "compute-bound": lambda step: 10 + 5 * count_tokens(step),
}
# With None nothing is drafted.
FIXED_SETTINGS: Final = (None, 0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

Request: TypeAlias = tuple[Any, list[int]]  # A prompt and its response.


def speed(steps: Sequence[Step], engine: Engine) -> float:
    return sum(step.gained for step in steps) / sum(map(engine, steps))


@dataclass
class _Running:
    handle: int
    response: list[int]
    position: int = 1
    gained: int = 1


class Simulation:
    """With an `engine`, its times reach the governor. Without, the `setting` is fixed.

    With `has_prefills`, every step has a chunk of some prompt: on average, a token for each that
    the step before generated.
    """

    def __init__(
        self,
        daemon: str,
        setting: float | None = 0.0,
        engine: Engine | None = None,
        seed: int = 0,
        tree: bool = False,
        has_prefills: bool = False,
        engine_name: str = "simulated",
    ) -> None:
        verifier, logger = Verifier() if engine else None, logging.getLogger("ngramd")
        self.client = EngineClient.start(daemon, None, logger, verifier, True, engine_name)
        self.governor = self.client._attachment.state.owner.governor
        self.wait_s = 1e-9
        self._options = DraftOptions(drafter="suffix", min_confidence=setting or 0, tree=tree)
        self._k = 0 if setting is None else K
        self._engine, self._noise = engine, noise(seed)
        self._prefills = random.Random(seed) if has_prefills else None

    def run(
        self,
        requests: Sequence[Request],
        batch: int,
        length: int,
        in_steps: bool = False,
        refills: bool = True,
    ) -> list[Step]:
        """Keep `batch` requests in flight for `length` tokens each on average, or steps."""
        waiting, owed = itertools.cycle(requests) if refills else iter(requests), batch * length
        running: list[_Running] = []
        steps: list[Step] = []
        while owed > 0:
            for prompt, response in itertools.islice(waiting, batch - len(running)):
                running.append(_Running(self.client.open(prompt, self._options), response))
            steps.append(step := self._step(running, steps[-1].gained if steps else 0))
            owed -= batch if in_steps else step.gained
            if self._engine:
                shape = step.batch, step.verified, step.prefill_tokens, not step.has_graph
                self.client.describe_step(*shape)
                self.client.assume_times(self._engine(step) * next(self._noise), self.wait_s)
            for one in running:
                if owed <= 0 or one.position == len(one.response):
                    self.client.finish(one.handle)
            running = [one for one in running if one.position < len(one.response)]
        return steps

    def _step(self, running: list[_Running], last_gained: int) -> Step:
        handles = [one.handle for one in running]
        tokens = [one.response[one.position - one.gained : one.position] for one in running]
        proposed = self.client.propose(handles, tokens, self._k)
        drafts, batch = proposed.tolist(), len(running)
        parents = proposed.parents.tolist() if self._options.tree else [None] * batch
        gained, verified = sum(map(_verify, running, drafts, parents)), sum(map(len, drafts))
        prefill = math.ceil(last_gained * self._prefills.expovariate(1)) if self._prefills else 0
        has_graph = not (self.governor.abilities.has_graphs and (prefill or verified < batch * K))
        return Step(batch, verified, gained, prefill, has_graph=has_graph)

    def __enter__(self) -> "Simulation":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.client.close()


def run_fixed(
    daemon: str,
    samples: Sequence[Sequence[Request]],
    batch: int,
    tokens_each: int,
    **settings: Any,
) -> list[list[Step]]:
    """The steps of each fixed setting. They are the same on every engine."""
    runs = []
    for setting in FIXED_SETTINGS:
        with Simulation(daemon, setting, **settings) as fixed:
            runs.append([step for one in samples for step in fixed.run(one, batch, tokens_each)])
    return runs


def over_the_best(steps: Sequence[Step], fixed: Sequence[Sequence[Step]], engine: Engine) -> float:
    return speed(steps, engine) / max(speed(run, engine) for run in fixed)


def _verify(request: _Running, draft: list[int], parents: list[int] | None) -> int:
    expected = request.response[request.position : request.position + len(draft) + 1]
    request.gained = count_accepted(draft, parents, expected[:-1]) + 1
    request.position += request.gained
    return request.gained
