"""Keep the daemon's histories in step with SGLang's requests, whose newest tokens are on a device.

A look-up sends the tokens of the step before it. A request that has missed one is given its history
again from the host, which under overlap is a step behind. So this never waits for the device.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ngramd.integration.core.adapter import AdapterCore
from ngramd.integration.core.async_steps import AsyncStepRing, Sampled
from ngramd.integration.sglang.new_tokens import NewTokens
from ngramd.integration.sglang.requests import describe_sampling, read_history


@dataclass(slots=True, eq=False)
class _Tracked:
    """This is a request's key in the core, since SGLang may reuse a request's id."""

    request: Callable[[], Any]  # The reference is weak, so that SGLang can free the request.
    retractions: int
    is_stale: bool = False  # Its next look-up must begin with its history.
    is_chunked: bool = False  # Its prefill goes on in a later step, so this one yields no token.
    unsent_steps: int = 0  # Only the tokens of the last of these are kept.
    verified: int = 0  # The draft positions of its last step.


class HybridRequests:
    """Only rank 0 has one. Call `steps.make_room` before any method."""

    def __init__(self, core: AdapterCore, steps: AsyncStepRing, new_tokens: NewTokens) -> None:
        self._core, self._steps, self._new_tokens = core, steps, new_tokens
        self._tracked: dict[str, _Tracked] = {}
        self._last_keys: list[_Tracked | None] = []

    def note_prefill(self, requests: Sequence[Any], chunked: Any) -> None:
        """Open the requests, so that the daemon indexes their prompts during the prefill."""
        self.drop_ended()
        for request in requests:
            if tracked := self._track(request):
                tracked.is_chunked = request is chunked

    def note_tokens(
        self,
        requests: Sequence[Any],
        slots: torch.Tensor,
        tokens: torch.Tensor,
        counts: torch.Tensor | None,
    ) -> None:
        """Keep what a step has sampled, as `NewTokens.keep` takes it."""
        self._new_tokens.keep(slots, tokens, counts)
        verified = tokens.shape[1] - 1
        for tracked in filter(None, map(self._track, requests)):
            tracked.unsent_steps += not tracked.is_chunked
            tracked.verified = verified

    def gather(
        self, requests: Sequence[Any], slots: torch.Tensor, sequence_lens: torch.Tensor
    ) -> tuple[Sampled, list[Any]]:
        """Return the tokens for a look-up, and its rows' keys."""
        keys = list(map(self._track, requests))
        if keys != self._last_keys:
            self._last_keys = keys
            self.drop_ended()
        for tracked, request in zip(keys, requests, strict=True):
            if tracked:
                if tracked.unsent_steps != 1 or self._is_behind(tracked):
                    self._resume(tracked, request)
                tracked.unsent_steps = 0
        verified = np.array([tracked.verified if tracked else 0 for tracked in keys], np.int32)
        return self._new_tokens.gather(slots, sequence_lens, verified), keys

    def finish(self, request_id: str) -> None:
        """End a request, after storing its last tokens if no look-up has sent them."""
        if not (tracked := self._tracked.pop(request_id, None)):
            return
        with self._core.guard("ngramd could not store the end of a response"):
            request = tracked.request()
            if request is not None and self._core.shares(tracked):
                # Under overlap a further step may be in flight, whose look-up has sent them.
                was_sent = tracked.unsent_steps < request.inflight_steps
                if self._is_behind(tracked) or not was_sent:
                    prompt_len = len(request.origin_input_ids_unpadded)
                    length = prompt_len + len(request.output_ids_through_stop)
                    self._core.resume(tracked, read_history(request, length))
        self._steps.out_of_sync.discard(tracked)
        self._core.finish(tracked)

    def drop_ended(self) -> None:
        """End aborted requests and those that ended in prefill, neither of which SGLang reports."""
        for request_id, tracked in list(self._tracked.items()):
            if (request := tracked.request()) is None or request.finished():
                self._steps.make_room()
                self.finish(request_id)
        self._steps.out_of_sync.intersection_update(self._tracked.values())

    def _is_behind(self, tracked: _Tracked) -> bool:
        return tracked.is_stale or tracked in self._steps.out_of_sync

    def _track(self, request: Any) -> _Tracked | None:
        if request.finished():  # Under overlap, a request may have ended after it was scheduled.
            return None
        tracked = self._tracked.get(request.rid)
        if tracked is None or tracked.request() is not request:
            return self._open(request)
        if tracked.retractions != request.retraction_count:  # It has a new slot.
            tracked.retractions = request.retraction_count
            tracked.is_stale, tracked.unsent_steps = True, 0
        return tracked

    def _open(self, request: Any) -> _Tracked:
        self._steps.make_room()
        self.finish(request.rid)
        # A request that another server has prefilled comes with tokens of its response.
        tracked = _Tracked(weakref.ref(request), request.retraction_count, bool(request.output_ids))
        self._tracked[request.rid] = tracked
        self._set_padding(request)
        prompt_len, sampling = len(request.origin_input_ids_unpadded), describe_sampling(request)
        prompt = read_history(request, prompt_len)
        self._core.open(tracked, prompt, prompt_len, sampling, borrow=not tracked.is_stale)
        return tracked

    def _resume(self, tracked: _Tracked, request: Any) -> None:
        """Send the history up to the tokens that the next look-up takes from the device."""
        self._steps.make_room()
        self._steps.out_of_sync.discard(tracked)
        self._set_padding(request)
        tracked.is_stale = False
        history = read_history(request, request.seqlen)
        if not (tracked.unsent_steps and request.inflight_steps > 1):  # The host has every token.
            self._new_tokens.keep_from_host(request.kv.req_pool_idx, int(history[-1]))
            history, tracked.verified = history[:-1], 0
        if self._core.is_open(tracked):
            self._core.resume(tracked, history)

    def _set_padding(self, request: Any) -> None:
        padding = len(request.origin_input_ids) - len(request.origin_input_ids_unpadded)
        self._new_tokens.set_padding(request.kv.req_pool_idx, padding)
