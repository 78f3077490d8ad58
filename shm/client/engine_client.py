"""The client of an inference engine, which must serve whether or not there is a daemon."""

import ctypes
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from ngramd.shm.client import codes
from ngramd.shm.client.async_step import AsyncStep
from ngramd.shm.client.client import UNNAMED, Client, TokenRows, Tokens
from ngramd.shm.client.drafts import Drafts
from ngramd.shm.client.governor.costs import Shape
from ngramd.shm.client.governor.state import NOT_OFFERED, Abilities, Plan
from ngramd.shm.client.governor.verifier import Verifier
from ngramd.shm.client.state import CALLS_MAX
from ngramd.shm.errors import MismatchError, NotRunningError
from ngramd.shm.limits import DRAFT_LEN_MAX, MODES
from ngramd.shm.options import DraftOptions
from ngramd.shm.segment.mapping import Segment

_SCHEDULING_NS_MAX: Final = 100_000_000  # After a longer gap between steps, the engine was paused.
_CROWDED_CALLS: Final = CALLS_MAX // 2


class Speed(NamedTuple):
    """These are one client's part of the same figures in `admin.counters.EngineUsage`."""

    mode: str
    has_head: bool
    with_s: float
    without_s: float
    draft_len: float
    verify_cost: float


class EngineClient(Client):
    """This client never waits in a step whose k is 0. Use `propose` or async steps, not both."""

    def __init__(
        self,
        segment: Segment,
        deadline_ms: float | None,
        logger: logging.Logger,
        verifier: Verifier | None,
        engine_name: str = UNNAMED,
        mode: str = "on",
    ) -> None:
        self._logger = logger
        super().__init__(segment, deadline_ms, engine_name, MODES.index(mode))
        self._state = self._attachment.state
        if verifier:
            self.govern(verifier)
        self._state.owner.wait_policy.waits_at_zero_k = False

    @classmethod
    def start(
        cls,
        name: str,
        deadline_ms: float | None,
        logger: logging.Logger,
        verifier: Verifier | None,
        needs_daemon: bool,
        engine_name: str = UNNAMED,
        mode: str = "on",
    ) -> "EngineClient":
        """Attach, with a governor if there is a `verifier`.

        Unless `needs_daemon`, a missing daemon only means no drafts until it starts.
        """
        try:
            segment = Segment.attach(name)
        except (NotRunningError, MismatchError) as error:
            if needs_daemon:
                raise
            if isinstance(error, MismatchError):  # An upgrade may be half done.
                logger.error("%s", error)
            segment = Segment.vacant(name)
        try:
            return cls(segment, deadline_ms, logger, verifier, engine_name, mode)
        except BaseException:
            segment.close()
            raise

    @property
    def has_daemon(self) -> bool:
        return self._attachment.is_daemon_alive()

    @property
    def is_crowded(self) -> bool:
        """Whether so many calls wait behind async steps that those should be run first."""
        return self._state.queue.pushed - self._state.queue.done > _CROWDED_CALLS

    @property
    def plan(self) -> Plan:
        """The governor's decision about the drafts that `propose` last returned."""
        return self._step.plan

    def planned_lengths(self) -> list[int]:
        """Return the length that this plan has for each row. Only a scheduler needs them."""
        return [row.length for row in self._step.rows[: self._step.batch]]

    def govern(self, verifier: Verifier) -> None:
        """Turn the governor on, or tell it more about the engine. No step may be under way."""
        governor, fields = self._state.owner.governor, verifier._asdict()
        widths = fields.pop("widths")
        governor.abilities = Abilities(has_graphs=any(widths.values()), **fields)
        batches = [widths.get(width, NOT_OFFERED) for width in range(DRAFT_LEN_MAX + 1)]
        governor.abilities.graph_batches[:] = batches
        governor.is_on = True

    def read_speed(self) -> Speed:
        """Return the totals so far. Any thread may call."""
        owner = self._state.owner
        own = owner.governor.speedup
        times = own.with_ns / 1e9, own.without_ns / 1e9
        return Speed(
            MODES[owner.switch.mode], owner.has_head, *times, own.draft_len, own.verify_cost
        )

    def note_start(self) -> None:
        """Say that a step begins, if the engine opens its requests only after their prefills."""
        governor, now_ns = self._state.owner.governor, time.monotonic_ns()
        governor.woke_ns = governor.woke_ns or now_ns
        if governor.ended_ns and now_ns - governor.ended_ns > _SCHEDULING_NS_MAX:
            governor.ended_ns = now_ns

    def join_head(self) -> None:
        """Say that a draft head drafts beside us. Call this before the first async step."""
        self._state.owner.has_head = True

    def describe_step(
        self, batch: int, verified: int, prefill_tokens: int = 0, missed_graph: bool = False
    ) -> None:
        """Say what the engine has run since the last `propose`, so that the next one can time it.

        If the engine's prefills are passes of their own, give the total of those in between.
        """
        shape = self._step.shape
        self._step.shape = Shape(shape.reports + 1, batch, verified, prefill_tokens, missed_graph)

    def assume_times(self, step_s: float, wait_s: float = 1e-9) -> None:
        """Give the governor a simulated engine's time for its last step, and for each wait."""
        governor = self._state.owner.governor
        governor.assumed_step_ns, governor.assumed_wait_ns = int(step_s * 1e9), int(wait_s * 1e9)

    def propose(self, requests: Sequence[int], new_tokens: TokenRows, k: int) -> Drafts:
        with self._attachment.lock:  # A switch of daemons would cut the step short.
            return super().propose(requests, new_tokens, k)

    def switch_daemon(self, segment: Segment) -> None:
        """Move to another daemon between two steps, with all open requests. Any thread may call.

        The former daemon is left once the async steps that are queued have run.
        """
        self._attachment.switch_daemon(segment)

    def has_left_former_daemon(self) -> bool:
        """Return whether the former daemon is left, leaving it if possible. Any thread may call."""
        self._attachment.catch_up()
        return not self._attachment.is_moving

    def watch_open_responses(self) -> Iterator[None]:
        """Yield for as long as a response that has begun by now could be sent to a new daemon."""
        owner, queue = self._state.owner, self._state.queue

        def sharing_handles() -> set[int]:
            return {one.handle for one in owner.requests[: owner.slots_used] if one.shares} - {0}

        queued = queue.pushed
        while queue.done < queued:
            yield
        handles = sharing_handles()
        while handles & sharing_handles():
            yield
        while owner.unacked_words:
            yield

    def resume(self, request: int, history: Tokens, options: DraftOptions) -> None:
        """Give an open request its whole history anew. It is reopened unless that only adds."""
        status = self._open(history, options, 0, request)
        if status < 0:
            raise self._explain(status, "the history with its prediction")
        self._borrowed.prompts.pop(request, None)

    def flush(self) -> None:
        """Send more of the pending prompts. Call in a step with a prefill."""
        self._borrowed.read_more()
        self._attachment.queue_call(codes.FLUSH_CALL)
        self._find_daemon()

    def queue_async_step(self, async_step: AsyncStep) -> None:
        """Queue an async step. Later calls wait behind it until `run_async_step` is called."""
        self._check_open()
        if self._is_blocking:  # Its drafts must not depend on how late a report is read.
            self._find_daemon()
        async_step.state, async_step.is_done = self._address, 0
        with self._attachment.lock:  # Or a switch of daemons could take this position.
            async_step.position = self._state.queue.last_async_step = self._state.queue.pushed
            self._attachment.queue_call(codes.ASYNC_STEP_CALL, ctypes.addressof(async_step))
        if self._caller.has_borrowed:
            self._borrowed.read_more()

    def retire_async_step(self, async_step: AsyncStep) -> None:
        """Log a finished async step's problems, and look for a new daemon if it missed drafts."""
        self._report(async_step)
        if async_step.rows_missed or async_step.checks_daemon:
            self._find_daemon()
        self._attachment.catch_up()

    def call_off_async_steps(self) -> None:
        """Drop the queued async steps, which their stream will never run."""
        self._state.queue.passed = self._state.queue.pushed
        self._attachment.catch_up()

    def _find_daemon(self) -> None:
        if not self._attachment.is_daemon_alive():
            self._attachment.try_reattach()

    def _give_up(self, is_alive: bool) -> None:
        """Raise only for a stuck daemon. One that is gone has been logged, which is enough."""
        if is_alive:
            super()._give_up(is_alive)
