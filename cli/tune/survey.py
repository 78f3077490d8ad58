"""Find what a drafter gives at every k and `min_confidence`, in one pass over a log.

For `ngram` this is exact. `suffix` remembers where its last draft came from, and here it drafts
after every token, so a few of its drafts differ from those of a replay. vLLM's `suffix` scores
whole drafts, so at a smaller k its corpus may choose another.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

import numpy as np

from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.spool import Spool
from ngramd.cli.replay.engine import Proposer
from ngramd.cli.replay.settings import options_for
from ngramd.cli.tune.counting import count_steps
from ngramd.cli.tune.drafters import Drafter

_MIN_CONFIDENCES: Final = (0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7)
_COMPARED_KS: Final = (4, 8, 12, 16, 32, 64, 128)
_PERIODS_MAX: Final = 20
_BATCH_WITHOUT_CORPUS: Final = 32  # Such requests are independent, so this affects only speed.
_STRETCH_STEPS_MAX: Final = 256


class Point(NamedTuple):
    """What a replay with these settings would show."""

    drafter: Drafter
    k: int
    min_confidence: float
    tokens_per_step: float
    drafted_per_step: float


class Survey:
    """One drafter's counts, by period (an equal share of the log), `min_confidence` and k."""

    def __init__(self, drafter: Drafter, requests: int, k_max: int) -> None:
        self.drafter = drafter
        self.min_confidences = (0.0,) if drafter.is_vllms else _MIN_CONFIDENCES
        self._all_requests = requests
        periods = min(requests, _PERIODS_MAX)
        self._requests = np.zeros(periods, np.int64)
        self._tokens = np.zeros(periods, np.int64)
        self._steps = np.zeros((periods, len(self.min_confidences), k_max), np.int64)
        self._drafted = np.zeros_like(self._steps)

    def add(self, request: "_Running") -> None:
        period = request.number * len(self._requests) // self._all_requests
        self._requests[period] += 1
        self._tokens[period] += len(request.response) - 1
        counts = self._steps[period], self._drafted[period]
        drafts = request.drafts, request.parents, request.confidences
        count_steps(request.response, *drafts, np.array(self.min_confidences), *counts)

    def points(self) -> Iterator[Point]:
        tokens = int(self._tokens.sum())
        steps, drafted = self._steps.sum(axis=0), self._drafted.sum(axis=0)
        for row, column in np.ndindex(steps.shape):
            divisor = max(1, int(steps[row, column]))
            rates = tokens / divisor, int(drafted[row, column]) / divisor
            yield Point(self.drafter, column + 1, self.min_confidences[row], *rates)

    def over_time(self, k: int, min_confidence: float) -> list[tuple[int, float]]:
        """Return, for each period, the requests up to its end and its tokens per step."""
        steps = self._steps[:, self.min_confidences.index(min_confidence), k - 1].tolist()
        periods = zip(self._requests.cumsum().tolist(), self._tokens.tolist(), steps, strict=True)
        return [(requests, tokens / count) for requests, tokens, count in periods if count]


def compare_with_tree(surveys: list[Survey]) -> list[tuple[int, float, float]]:
    """Return some values of k, each with the tokens per step of ngramd's best chain and tree."""
    rates: dict[tuple[int, bool], float] = {}
    for point in (one for survey in surveys for one in survey.points()):
        if not point.drafter.is_vllms and point.min_confidence == 0:
            key = point.k, point.drafter.options.tree
            rates[key] = max(rates.get(key, 0), point.tokens_per_step)
    k_max = max(k for k, _ in rates)
    ks = [*(k for k in _COMPARED_KS if k < k_max), k_max]
    return [(k, rates[k, False], rates[k, True]) for k in ks]


class _Running:
    def __init__(self, number: int, handle: int, request: RecordedRequest, k_max: int) -> None:
        self.number = number
        self.handle = handle
        self.response = np.array(request.response, np.int32)
        self.drafts = np.empty((len(self.response), k_max), np.int32)
        self.confidences = np.empty(self.drafts.shape, np.float32)
        self.parents = np.tile(np.arange(-1, k_max - 1, dtype=np.int32), (len(self.response), 1))
        self.position = 0

    @property
    def remaining(self) -> int:
        return len(self.response) - self.position


def run_survey(
    proposer: Proposer,
    requests: Spool,
    drafter: Drafter,
    k_max: int,
    concurrency: int,
    on_progress: Callable[[int], None],
) -> Survey:
    """Draft after every token. `on_progress` is called with the number of newly done requests."""
    survey = Survey(drafter, requests.requests, k_max)
    batch = concurrency if drafter.has_corpus else _BATCH_WITHOUT_CORPUS
    waiting = enumerate(requests)
    running: list[_Running] = []
    while True:
        for number, request in itertools.islice(waiting, batch - len(running)):
            handle = proposer.open(request.prompt, options_for(drafter.options, request.tenant))
            running.append(_Running(number, handle, request, k_max))
        if not running:
            return survey
        _draft_a_stretch(proposer, running, k_max, drafter.options.tree)
        for done in running:
            if not done.remaining:
                proposer.finish(done.handle)
                survey.add(done)
                on_progress(1)
        running = [unfinished for unfinished in running if unfinished.remaining]


def _draft_a_stretch(proposer: Proposer, running: list[_Running], k_max: int, tree: bool) -> None:
    """Run steps in which the batch stays the same, so that their drafts can be copied in bulk."""
    length = min(_STRETCH_STEPS_MAX, *(request.remaining for request in running))
    handles = [request.handle for request in running]
    tokens = np.stack([request.response[request.position :][:length] for request in running], 1)
    steps = [
        proposer.propose(handles, new_tokens, k_max) for new_tokens in tokens[..., None].tolist()
    ]
    drafts = np.array([step.tokens for step in steps])
    confidences = np.array([step.confidences for step in steps])
    parents = np.array([step.parents for step in steps]) if tree else None
    for row, request in enumerate(running):
        stretch = slice(request.position, request.position + length)
        request.drafts[stretch] = drafts[:, row]
        request.confidences[stretch] = confidences[:, row]
        if parents is not None:
            request.parents[stretch] = parents[:, row]
        request.position += length
