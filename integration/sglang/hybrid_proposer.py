"""Draft beside a head in SGLang's steps. This imports no SGLang, and has not run on a GPU.

Rank 0 alone merges and chooses the width, and then broadcasts both, so the ranks cannot differ.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
import torch
import torch.distributed as dist

from ngramd.integration.core.adapter import AdapterCore
from ngramd.integration.core.engine import Engine
from ngramd.integration.core.options import AdapterOptions
from ngramd.integration.distributed.async_broadcast import AsyncBroadcast
from ngramd.integration.distributed.transfers import HOST, new_buffer
from ngramd.integration.sglang.passes import Pass

_STEPS_IN_FLIGHT: Final = 2  # Under overlap, SGLang launches a step before it reads the last.


class HybridProposer:
    """Every rank builds one, and makes the same calls with SGLang's `Req` objects.

    In a decode step, call `look_up`, queue the head's passes, and call `merge`. After any step,
    call `note_tokens`. The narrowest width in the engine's verifier is the head's greatest length.
    """

    def __init__(
        self,
        engine: Engine,
        options: AdapterOptions,
        slots_max: int,
        device: torch.device,
        group: dist.ProcessGroup | None,
        send: Callable[[torch.Tensor], object] | None = None,
    ) -> None:
        """Attach on rank 0. `AsyncBroadcast` explains `group` and `send`."""
        self._verifier, self._context_len = engine.verifier, engine.model.context_len
        head_len_max, *self._wider = widths = sorted(engine.verifier.widths)
        self._has_graphs = any(engine.verifier.widths.values())
        self._is_governed = options.is_governed
        self._broadcast = AsyncBroadcast(group, (slots_max, widths[-1]), device, True, send)
        self._shared_width = new_buffer((1,), torch.int32, HOST)
        # These are the last decode step, with the prefills since, and its head's length.
        self._last_step, self._last_head_len = Pass(), 0
        self._core = core = AdapterCore(engine, options, self._broadcast)
        with self._broadcast.shared_failure():
            if core.is_attached:  # The other ranks need no numba.
                from ngramd.integration.core.merging import HybridStepRing
                from ngramd.integration.sglang.hybrid_requests import HybridRequests
                from ngramd.integration.sglang.new_tokens import NewTokens

                self._steps = steps = HybridStepRing(
                    core.client,
                    self._broadcast,
                    device,
                    _STEPS_IN_FLIGHT,
                    engine.logger,
                    head_len_max,
                )
                steps.choose_ordering(None if options.stream_ordered else "stream_ordered is false")
                new_tokens = NewTokens(slots_max, widths[-1] + 1, device)
                self._requests = HybridRequests(core, steps, new_tokens)

    def note_prefill(self, requests: Sequence[Any], tokens: int, chunked: Any = None) -> None:
        """Note a prefill of so many `tokens`. It leaves the prompt of `chunked` unfinished."""
        if self._core.is_attached:
            step = self._last_step
            self._last_step = step._replace(prefill_tokens=step.prefill_tokens + tokens)
            with self._core.guard("ngramd could not open a request"):
                self._steps.make_room()
                self._requests.note_prefill(requests, chunked)
                self._core.client.flush()

    def look_up(
        self,
        requests: Sequence[Any],
        slots: torch.Tensor,
        sequence_lens: torch.Tensor,
        head_len: int,
    ) -> None:
        """Queue the look-up on a side stream, where it runs during the head's passes."""
        if not self._core.is_attached:
            return
        steps, k = self._steps, max(self._wider, default=head_len)
        with self._core.guard("ngramd has no drafts for this step"), steps.beside_head(head_len):
            steps.make_room()
            sampled, keys = self._requests.gather(requests, slots, sequence_lens)
            # The client subtracts the head's positions in the rows that it is given. Those are
            # not the last step's rows if a request has joined or left since.
            by_head = int(np.minimum(sampled.verified, self._last_head_len).sum())
            last = self._last_step
            verified = last.verified + by_head
            steps.describe_step(last.batch, verified, last.prefill_tokens, last.missed_graph)
            steps.step(sampled, keys, self._core.handles_of(keys), k)

    def merge(self, requests: Sequence[Any], head_tokens: torch.Tensor) -> torch.Tensor:
        """Return the `[batch, width]` tokens to verify, which the next step overwrites."""
        batch, head_len = head_tokens.shape
        width, is_merged = head_len, False
        if self._core.is_attached:
            with self._core.guard("ngramd has no width for this step"):
                width = self._choose_width(requests, head_len)
            with self._core.guard("ngramd could not merge its drafts"):
                is_merged = self._steps.merge(head_tokens, None)  # SGLang has no confidences.
            width = width if is_merged else head_len
            missed = self._has_graphs and batch > self._verifier.widths.get(width, 0)
            self._last_step = Pass(0, batch, batch * (width - head_len), missed)
            self._last_head_len = head_len
        if self._broadcast.is_leader and not is_merged:
            self._broadcast.tokens(batch)[:, :head_len] = head_tokens
        # Only these may raise: the engine's group is broken then, and its ranks would disagree.
        self._broadcast.send(batch)
        if self._wider and self._broadcast.has_others:
            self._shared_width.numpy()[0] = width
            self._broadcast.broadcast(self._shared_width)
            width = int(self._shared_width.numpy()[0])
        return self._broadcast.tokens(batch)[:, :width]

    def note_tokens(
        self,
        requests: Sequence[Any],
        slots: torch.Tensor,
        tokens: torch.Tensor,
        counts: torch.Tensor | None,
    ) -> None:
        """Keep a step's tokens, one for each node, for the next. A prefill has no `counts`."""
        if self._core.is_attached:
            with self._core.guard("ngramd has missed a step's tokens"):
                self._requests.note_tokens(requests, slots, tokens.view(len(requests), -1), counts)

    def note_finish(self, request_id: str) -> None:
        if self._core.is_attached:
            with self._core.guard("ngramd could not end a request"):
                self._steps.make_room()
                self._requests.finish(request_id)

    def drop_ended(self) -> None:
        if self._core.is_attached:
            with self._core.guard("ngramd could not end its requests"):
                self._requests.drop_ended()

    def close(self) -> None:
        if self._core.is_attached:
            with self._core.guard("ngramd could not wait for its last steps"):
                self._steps.close()
        self._core.close()

    def _choose_width(self, requests: Sequence[Any], head_len: int) -> int:
        """Return the widest width within the governor's last plan that this batch has room for."""
        if not self._wider:
            return head_len
        planned = self._steps.read_width() if self._is_governed else self._wider[-1]
        if planned <= head_len:
            return head_len
        batch, verifier = len(requests), self._verifier
        # The host may be a whole step behind, and SGLang reserves only the head's positions.
        longest = max(request.seqlen for request in requests) + self._wider[-1] + 1
        nodes_max = min(self._context_len - longest - head_len, verifier.tokens_max // batch)
        # Outside a graph, SGLang may make a mask for whole contexts, which can take gigabytes.
        fitting = (
            width
            for width in self._wider
            if width <= planned
            and width < nodes_max
            and (batch <= verifier.widths[width] or not self._has_graphs)
        )
        return max(fitting, default=head_len)
