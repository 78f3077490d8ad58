"""Merge our drafts with a draft head's on the device. This has not run on a GPU.

The look-up runs on a side stream during the head's forward passes. The host waits for neither.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any, Final

import torch

from ngramd.integration.core import streams
from ngramd.integration.core.async_steps import AsyncStepRing, Sampled, span_of
from ngramd.integration.distributed import transfers
from ngramd.integration.distributed.async_broadcast import AsyncBroadcast
from ngramd.shm.client.async_step import AsyncStep
from ngramd.shm.client.engine_client import EngineClient

_NO_CONFIDENCE: Final = 0.5


def merge_drafts(
    drafts: torch.Tensor,
    thresholds: torch.Tensor,
    head_tokens: torch.Tensor,
    head_confidences: torch.Tensor,
) -> None:
    """Put the head's tokens at the start of each of our drafts, unless ours are the better bet.

    Each tensor is `[batch, the head's length]`, so the rest of our draft stays either way. Ours are
    kept if, where the two first differ, the head's confidence is under that position's threshold.
    """
    first = (drafts != head_tokens).view(torch.uint8).argmax(1, keepdim=True)
    keeps_ours = (head_confidences < thresholds).gather(1, first)
    torch.where(keeps_ours, drafts, head_tokens, out=drafts)


class HybridStepRing(AsyncStepRing):
    """In each step, call `step` inside `beside_head`, then queue the head's passes, then `merge`.

    `broadcast` must have room for confidences, which is where the thresholds go.
    """

    def __init__(
        self,
        client: EngineClient,
        broadcast: AsyncBroadcast,
        device: torch.device,
        steps_in_flight: int,
        logger: logging.Logger,
        head_len_max: int,
    ) -> None:
        super().__init__(client, broadcast, device, steps_in_flight, logger)
        client.join_head()
        self._lookup_stream, self._stopwatch = streams.new_stream(device), streams.Stopwatch(device)
        # The host learns from the head's draft, which the next step takes down with its tokens.
        shape, is_pinned = (broadcast.batch_max, 2, head_len_max), device.type != "cpu"
        self._kept = kept = transfers.new_buffer(shape, torch.int32, device)
        self._pinned = transfers.new_buffer(shape, torch.int32, transfers.HOST, is_pinned)
        confidences = kept.view(torch.float32)[:, 1].fill_(_NO_CONFIDENCE)
        self._views = functools.lru_cache(transfers.CACHED_VIEWS_MAX)(
            lambda batch, length: (
                broadcast.tokens(batch)[:, :length],
                broadcast.confidences[:batch, :length],
                kept[:batch, 0, :length],
                confidences[:batch, :length],
            )
        )
        for slot in self._slots:
            slot.async_step.head_drafts = span_of(self._pinned.numpy())
            slot.async_step.head_len_max = head_len_max
        self._head_len = 0
        self._asked: AsyncStep | None = None  # The step whose drafts the next merge is for.
        self._merged: tuple[int, int] | None = None  # The last merged step's position and batch.

    @contextlib.contextmanager
    def beside_head(self, head_len: int) -> Iterator[None]:
        """Put what is queued inside on the side stream, where it can read the sampled tokens."""
        self._head_len, self._asked = head_len, None
        self._stopwatch.start()
        self._lookup_stream.wait_stream(self._backend.current_stream(self._device))
        with self._backend.stream(self._lookup_stream):
            yield

    def step(self, sampled: Sampled, keys: list[Any], handles: list[int], k: int) -> None:
        async_step = self._free[0].async_step
        async_step.head_len, async_step.head_ns = min(self._head_len, k), self._stopwatch.last_ns
        async_step.merged_position, batch = self._merged or (0, 0)
        if self._merged:
            self._pinned[:batch].copy_(self._kept[:batch], non_blocking=True)
        self._merged = None
        self._try_queue(sampled, keys, handles, k)
        self._asked = async_step if k else None

    def read_width(self) -> int:
        """Return the width from the newest finished step before the present one, without waiting.

        Call this before `merge`.
        """
        steps = (slot.async_step for slot in self._slots)
        done = [step for step in steps if step.is_done and step is not self._asked]
        return max(done, key=lambda step: step.position).plan.width if done else 0

    def merge(self, head_tokens: torch.Tensor, head_confidences: torch.Tensor | None) -> bool:
        """Leave the merged drafts in the broadcast's tensor, or return False if there are none.

        Call this in every step. The head's tensors may have more columns than it has drafted.
        """
        self._stopwatch.stop()
        asked, self._asked = self._asked, None
        try:
            if asked:
                with self._backend.stream(self._lookup_stream):
                    self._deliver(asked.batch)
        finally:  # The next step changes the histories, which the side stream may still read.
            self._backend.current_stream(self._device).wait_stream(self._lookup_stream)
        if not asked:
            return False
        batch, length = asked.batch, asked.head_len
        drafts, thresholds, kept_tokens, confidences = self._views(batch, length)
        head_tokens = head_tokens[:, :length]
        kept_tokens.copy_(head_tokens)
        if head_confidences is not None:
            confidences.copy_(head_confidences[:batch, :length])
        merge_drafts(drafts, thresholds, head_tokens, confidences)
        self._merged = asked.position, batch
        return True
