"""What both shims do: attach on TP rank 0, draft without ever raising, and broadcast."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ngramd.integration.broadcast import DraftBroadcast, GroupDrafts
from ngramd.integration.connection import Connection
from ngramd.integration.shims.options import ShimOptions
from ngramd.integration.shims.tracker import RequestTracker, Step, logger
from ngramd.shm import DaemonError
from ngramd.shm.control import is_usable
from ngramd.shm.segment import DEFAULT_NAME

if TYPE_CHECKING:
    from ngramd.shm import Drafts


class ShimCore:
    """Every rank of the group has one. On all but rank 0, only the broadcast does anything."""

    def __init__(
        self,
        vllm_config: Any,
        options: ShimOptions,
        group: dist.ProcessGroup | None,
        device: torch.device,
        max_model_len: int | None,
    ) -> None:
        self.k_max: int = vllm_config.speculative_config.num_speculative_tokens
        batch_max = vllm_config.scheduler_config.max_num_seqs
        self._broadcast = DraftBroadcast(group, batch_max, self.k_max, device)
        self._connection: Connection | None = None
        self._tracker: RequestTracker | None = None
        with self._broadcast.shared_failure():
            if self._broadcast.is_leader:
                draft_options = dataclasses.replace(
                    options.draft,
                    max_model_len=max_model_len,
                    vocab_size=vllm_config.model_config.get_vocab_size(),
                )
                self._connection = _connect(options)
                self._tracker = RequestTracker(self._connection.client, draft_options)

    def open(self, key: Hashable, history: Any) -> None:
        """Optional: a request that a step brings unannounced is opened then."""
        if self._tracker:
            self._tracker.open(key, history)

    def finish(self, key: Hashable) -> None:
        if self._tracker:
            self._tracker.finish(key)

    def finish_all(self) -> None:
        if self._tracker:
            self._tracker.finish_all()

    def draft_alone(self, read_step: Callable[[], Step], batch: int) -> list[list[int]]:
        """Rank 0 gets the drafts, and the other ranks empty ones."""
        rows, drafts = self._draft(read_step)
        if drafts is not None and len(rows) == batch:
            return drafts.tolist()
        by_row = dict(zip(rows, drafts.tolist(), strict=True)) if drafts is not None else {}
        return [by_row.get(row, []) for row in range(batch)]

    def draft_together(self, read_step: Callable[[], Step], batch: int) -> GroupDrafts:
        """Every rank gets the drafts, as `[batch, k_max]`."""
        with self._broadcast:
            rows, drafts = self._draft(read_step)
            if drafts is not None:
                tokens = drafts.tokens
                self._broadcast.host_array[rows, : tokens.shape[1]] = tokens
        return self._broadcast.drafts(batch, self.k_max)

    def close(self) -> None:
        self._tracker = None
        if self._connection:
            self._connection.close()

    def _draft(self, read_step: Callable[[], Step]) -> tuple[list[int], "Drafts | None"]:
        """A step with no drafts is only slower, but an exception would end the engine."""
        if self._tracker is None:
            return [], None
        try:
            return self._tracker.draft(read_step())
        except Exception as error:
            if not isinstance(error, DaemonError):  # Then the step's tokens may not have arrived.
                self._tracker.finish_all()
            logger.exception("ngramd has no drafts for this step")
            return [], None


def _connect(options: ShimOptions) -> Connection:
    name = options.name or (DEFAULT_NAME if is_usable(DEFAULT_NAME) else None)
    connection = Connection(name, options.workers, options.deadline_ms)
    how = "attached to the running" if name else "started a private"
    logger.info("ngramd %s daemon %r", how, connection.daemon_name)
    return connection
