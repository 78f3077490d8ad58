"""Carry an async step's drafts from rank 0's host to every rank's device, with no kernel."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist

from ngramd.integration.distributed import transfers
from ngramd.integration.distributed.broadcast import Ranks
from ngramd.integration.distributed.transfers import new_buffer


class AsyncBroadcast(Ranks):
    """Hold the message, whose rows are as `AsyncStep.message` has them. Only a batch's rows move.

    `group` must be a CPU group. If `send` is given, it broadcasts a tensor that is on `device`.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        shape: tuple[int, int],
        device: torch.device,
        has_confidences: bool,
        send: Callable[[torch.Tensor], object] | None,
    ) -> None:
        super().__init__(group)
        self._send = send or self.broadcast
        self.batch_max, self.k_max = batch_max, k_max = shape
        shape = batch_max, k_max + has_confidences * -(-k_max // 2)
        message = pinned = new_buffer(shape, torch.int64, device)
        self.confidences = message.view(torch.float32)[:, 2 * k_max : 3 * k_max]
        self._is_on_host = device == transfers.HOST
        if self.is_leader and not self._is_on_host:
            is_pinned = device.type != transfers.HOST.type
            pinned = transfers.new_buffer(shape, torch.int64, transfers.HOST, is_pinned)
        if self.is_leader:
            self.host_words = pinned.view(torch.int32).numpy()
        self._views = functools.lru_cache(transfers.CACHED_VIEWS_MAX)(
            lambda batch: (message[:batch, :k_max], message[:batch], pinned[:batch])
        )

    def tokens(self, batch: int) -> torch.Tensor:
        """Return the drafts, as int64 `[batch, k_max]`. The next step overwrites them."""
        return self._views(batch)[0]

    def upload(self, batch: int) -> None:
        """Queue rank 0's copy to the device. The stream orders it before the next step's writes."""
        if not self._is_on_host:
            _, rows, pinned = self._views(batch)
            rows.copy_(pinned, non_blocking=True)

    def clear(self, batch: int) -> None:
        """Draft token 0 everywhere, in place of an upload."""
        self._views(batch)[1].zero_()

    def send(self, batch: int) -> None:
        """Broadcast the rows. Call this on every rank even after an error, or the rest hang."""
        if self.has_others:
            self._send(self._views(batch)[1])
