"""The decode loop of a speculating engine whose model always gives the recorded response."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.replay.figures import Counts, Outcome, Sample
from ngramd.cli.replay.settings import ReplaySettings, options_for
from ngramd.shm import DraftOptions


class Proposer(Protocol):
    """What a replay drafts with: a `Client`, a `GroupProposer`, or a model of vLLM's drafter."""

    def open(self, prompt_tokens: Any, options: DraftOptions | None = None) -> int: ...
    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> Any: ...
    def finish(self, request: int) -> None: ...


class _Running:
    def __init__(self, handle: int, response: list[int], counts: Counts) -> None:
        self.handle, self.response, self._counts = handle, response, counts
        self.new_tokens = response[:1]  # The prefill gives the first token, which is not counted.
        self.position = 1
        self.was_drafted = [False] * len(response)

    @property
    def is_done(self) -> bool:
        return self.position == len(self.response)

    def verify(self, draft: list[int], parents: list[int] | None) -> None:
        """Advance by the draft's accepted path and one more token, up to the response's end."""
        expected = self.response[self.position : self.position + len(draft) + 1]
        accepted = count_accepted(draft, parents, expected)
        self.was_drafted[self.position : self.position + accepted] = [True] * accepted
        self.new_tokens = expected[: accepted + 1]
        self.position += len(self.new_tokens)
        self._counts.add_step(len(draft), accepted, len(self.new_tokens))


def count_accepted(draft: list[int], parents: list[int] | None, expected: list[int]) -> int:
    """Return the length of the draft's path that `expected` begins with. A chain has no parents."""
    accepted, reached = 0, -1
    for index, token in enumerate(draft):
        if accepted == len(expected):
            break
        if parents and parents[index] != reached:
            continue
        if token == expected[accepted]:
            accepted, reached = accepted + 1, index
        elif not parents:
            break
    return accepted


def replay(
    proposer: Proposer,
    requests: Iterable[RecordedRequest],
    settings: ReplaySettings,
    on_progress: Callable[[int], None],
) -> Outcome:
    """Decode all requests, and call `on_progress` with each number of newly finished ones."""
    outcome = Outcome(settings)
    waiting = enumerate(requests)
    running: list[_Running] = []
    while True:
        while len(running) < settings.concurrency and (next_up := next(waiting, None)):
            number, recorded = next_up
            handle = proposer.open(recorded.prompt, options_for(settings.options, recorded.tenant))
            counts = outcome.tenants.setdefault(recorded.tenant, Counts([0] * settings.k))
            counts.requests += 1
            running.append(_Running(handle, recorded.response, counts))
            if number in settings.sampled:
                outcome.samples.append(Sample(number, recorded.response, running[-1].was_drafted))
        if not running:
            return outcome
        if done := [request for request in running if request.is_done]:
            running = [request for request in running if not request.is_done]
            _finish(proposer, done)
            on_progress(len(done))
        else:
            _step(proposer, running, settings.k, outcome)


def _step(proposer: Proposer, running: list[_Running], k: int, outcome: Outcome) -> None:
    handles = [request.handle for request in running]
    new_tokens = [request.new_tokens for request in running]
    began_ns = time.perf_counter_ns()
    drafts = proposer.propose(handles, new_tokens, k)
    tokens = drafts.tolist()
    parents = drafts.parents.tolist() if outcome.settings.options.tree else [None] * len(running)
    outcome.add_latency(time.perf_counter_ns() - began_ns)
    for request, draft, links in zip(running, tokens, parents, strict=True):
        request.verify(draft, links)


def _finish(proposer: Proposer, done: list[_Running]) -> None:
    """Send each request's last tokens and then finish it, as a real engine does."""
    handles = [request.handle for request in done]
    proposer.propose(handles, [request.new_tokens for request in done], 0)
    for handle in handles:
        proposer.finish(handle)
