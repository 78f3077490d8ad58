"""The client of an inference engine, which must serve whether or not there is a daemon."""

import ctypes
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Final

from ngramd.shm.client import codes
from ngramd.shm.client.async_step import AsyncStep
from ngramd.shm.client.client import UNNAMED, Client, TokenRows, Tokens
from ngramd.shm.client.drafts import Drafts
from ngramd.shm.client.state import CALLS_MAX
from ngramd.shm.errors import MismatchError, NotRunningError
from ngramd.shm.options import DraftOptions
from ngramd.shm.segment.mapping import Segment

_CROWDED_CALLS: Final = CALLS_MAX // 2


class EngineClient(Client):
    """This client never waits in a step whose k is 0. Use `propose` or async steps, not both."""

    def __init__(
        self,
        segment: Segment,
        deadline_ms: float | None,
        logger: logging.Logger,
        governor_mode: int,
        engine_name: str = UNNAMED,
    ) -> None:
        self._logger = logger
        super().__init__(segment, deadline_ms, engine_name)
        self._state = self._attachment.state
        self._state.owner.governor.mode = governor_mode
        self._state.owner.wait_policy.waits_at_zero_k = False

    @classmethod
    def start(
        cls,
        name: str,
        deadline_ms: float | None,
        logger: logging.Logger,
        governor_mode: int,
        needs_daemon: bool,
        engine_name: str = UNNAMED,
    ) -> "EngineClient":
        """Attach. Unless `needs_daemon`, a missing daemon only means no drafts until it starts."""
        try:
            segment = Segment.attach(name)
        except (NotRunningError, MismatchError) as error:
            if needs_daemon:
                raise
            if isinstance(error, MismatchError):  # An upgrade may be half done.
                logger.error("%s", error)
            segment = Segment.vacant(name)
        try:
            return cls(segment, deadline_ms, logger, governor_mode, engine_name)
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

    def assume_step_time(self, seconds: float) -> None:
        """Tell the governor how long a simulated engine's last step took."""
        self._state.owner.governor.ended_ns = time.monotonic_ns() - int(seconds * 1e9)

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
        """Send more of the pending prompts. Call in a step with a prefill, which is not timed."""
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
        if async_step.rows_missed:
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
