"""What both shims do: attach on TP rank 0, and open and end requests without ever raising."""

import contextlib
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from ngramd.integration.broadcast import DraftBroadcast
from ngramd.integration.tracker import RequestTracker
from ngramd.integration.vllm.guard import guarded, logger
from ngramd.integration.vllm.options import ShimOptions
from ngramd.integration.vllm.request_options import RequestOptions
from ngramd.shm.options import DRAFTERS

if TYPE_CHECKING:
    from ngramd.shm.client.engine_client import EngineClient


class ShimCore:
    """Every rank of the group has one. Only rank 0's has a client and a tracker."""

    def __init__(
        self,
        vllm_config: Any,
        options: ShimOptions,
        broadcast: DraftBroadcast,
        max_model_len: int | None,
        can_trim: bool,
    ) -> None:
        """`can_trim`: the runner verifies no more of a draft than it is given."""
        self.k_max: int = vllm_config.speculative_config.num_speculative_tokens
        self.takes_pieces = DRAFTERS[options.draft.drafter].takes_pieces
        self.client: EngineClient | None = None
        self.tracker: RequestTracker | None = None
        with contextlib.ExitStack() as resources:
            with broadcast.shared_failure():
                if broadcast.is_leader:
                    from ngramd.integration.vllm.attaching import attach  # It loads numba.

                    model_config = vllm_config.model_config
                    self._request_options = RequestOptions(options, model_config, max_model_len)
                    self.client = attach(vllm_config, options, can_trim, resources)
                    self.tracker = RequestTracker(self.client, logger)
            self._resources = resources.pop_all()

    def open(
        self, key: Hashable, history: Any, prompt_len: int, sampling_params: Any, borrow: bool
    ) -> None:
        """Call before a request's first step, and whenever it gets a new prompt."""
        if self.tracker:
            options = self._request_options.choose(sampling_params, prompt_len)
            self.tracker.open(key, history, options, borrow)

    @guarded("ngramd could not store the end of a response")
    def complete(self, key: Hashable, prompt_len: int, response: list[int]) -> None:
        """Call before `finish` if the request's last steps may not have reached the tracker."""
        if self.tracker:
            self.tracker.complete(key, prompt_len, response)

    @guarded("ngramd could not end a request")
    def finish(self, key: Hashable) -> None:
        if self.tracker:
            self.tracker.finish(key)

    @guarded("ngramd could not detach")
    def close(self) -> None:
        self.client = self.tracker = None
        self._resources.close()
