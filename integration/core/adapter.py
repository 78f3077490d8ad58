"""Attach to the daemon on TP rank 0, and open and end requests for an adapter."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from ngramd.integration.core.engine import Engine, Sampling
from ngramd.integration.core.options import AdapterOptions
from ngramd.integration.core.request_options import RequestOptions
from ngramd.integration.core.tracker import RequestTracker
from ngramd.integration.distributed.broadcast import Ranks
from ngramd.shm.options import DRAFTERS

if TYPE_CHECKING:
    from ngramd.shm.client.engine_client import EngineClient


class AdapterCore:
    """Every rank of the group builds one, but only rank 0's has a client and a tracker."""

    def __init__(self, engine: Engine, options: AdapterOptions, ranks: Ranks) -> None:
        self.takes_chunks = DRAFTERS[options.draft.drafter].takes_chunks
        self.client: EngineClient | None = None
        self.tracker: RequestTracker | None = None
        self._logger = engine.logger
        with contextlib.ExitStack() as resources:
            with ranks.shared_failure():
                if ranks.is_leader:
                    from ngramd.integration.core.attaching import attach  # It loads numba.

                    self._request_options = RequestOptions(options, engine)
                    self.client = attach(engine, options, resources)
                    self.tracker = RequestTracker(self.client, engine.logger)
            self._resources = resources.pop_all()

    def open(
        self, key: Hashable, history: Any, prompt_len: int, sampling: Sampling | None, borrow: bool
    ) -> None:
        """Open a request. Call this before its first step, and whenever it gets a new prompt."""
        if self.tracker:
            options = self._request_options.choose(sampling, prompt_len)
            self.tracker.open(key, history, options, borrow)

    def complete(self, key: Hashable, prompt_len: int, response: list[int]) -> None:
        """Store any last tokens of a response that no step has sent. Call this before `finish`."""
        if self.tracker:
            with self.guard("ngramd could not store the end of a response"):
                self.tracker.complete(key, prompt_len, response)

    def finish(self, key: Hashable) -> None:
        if self.tracker:
            with self.guard("ngramd could not end a request"):
                self.tracker.finish(key)

    def close(self) -> None:
        self.client = self.tracker = None
        with self.guard("ngramd could not detach"):
            self._resources.close()

    @contextlib.contextmanager
    def guard(self, message: str) -> Iterator[None]:
        """Log any exception with `message`. A lost draft only slows the engine; a raise ends it."""
        try:
            yield
        except Exception:
            self._logger.exception(message)
