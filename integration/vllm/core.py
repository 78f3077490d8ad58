"""What both shims do: attach on TP rank 0, draft without ever raising, and broadcast."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist

from ngramd.integration.broadcast import DraftBroadcast, GroupDrafts, RowDrafts
from ngramd.integration.connection import Connection
from ngramd.integration.tracker import Batch, RequestTracker
from ngramd.integration.vllm.guard import guarded, logger
from ngramd.integration.vllm.options import ShimOptions
from ngramd.integration.vllm.request_options import RequestOptions
from ngramd.shm.admin.control import is_usable
from ngramd.shm.admin.host import usable_cpus
from ngramd.shm.admin.sizing import Sizing, size_private_daemon
from ngramd.shm.options import DRAFTERS
from ngramd.shm.segment.mapping import DEFAULT_NAME


class ShimCore:
    """Every rank of the group has one. On all but rank 0, only the broadcast does anything."""

    def __init__(
        self,
        vllm_config: Any,
        options: ShimOptions,
        group: dist.ProcessGroup | None,
        device: torch.device,
        max_model_len: int | None,
        has_confidences: bool = False,
    ) -> None:
        self.k_max: int = vllm_config.speculative_config.num_speculative_tokens
        batch_max = vllm_config.scheduler_config.max_num_seqs
        self._broadcast = DraftBroadcast(group, batch_max, self.k_max, device, has_confidences)
        self.is_leader = self._broadcast.is_leader
        self.confidences = self._broadcast.confidences  # Of the drafts that were last shared.
        self.takes_pieces = DRAFTERS[options.draft.drafter].takes_pieces
        self._connection: Connection | None = None
        self._tracker: RequestTracker | None = None
        with self._broadcast.shared_failure():
            if self.is_leader:
                model_config = vllm_config.model_config
                self._request_options = RequestOptions(options, model_config, max_model_len)
                self._connection = _connect(vllm_config, options)
                self._tracker = RequestTracker(self._connection.client, logger)

    def is_open(self, key: Hashable) -> bool:
        return self._tracker is not None and self._tracker.is_open(key)

    def open(self, key: Hashable, prompt: Any, sampling_params: Any, borrow: bool) -> None:
        """Call before a request's first step, and whenever it gets a new prompt."""
        if self._tracker:
            self._tracker.open(key, prompt, self._request_options.choose(sampling_params), borrow)

    @guarded("ngramd could not store the end of a response")
    def complete(self, key: Hashable, prompt_len: int, response: list[int]) -> None:
        """Call before `finish` if the request's last steps may not have reached `draft`."""
        if self._tracker:
            self._tracker.complete(key, prompt_len, response)

    @guarded("ngramd could not end a request")
    def finish(self, key: Hashable) -> None:
        if self._tracker:
            self._tracker.finish(key)

    @guarded("ngramd could not end its requests")
    def finish_all(self) -> None:
        if self._tracker:
            self._tracker.finish_all()

    def draft(self, read_batch: Callable[[], Batch]) -> "RowDrafts | None":
        """Only rank 0 reads the batch, and gets drafts."""
        try:  # Not `guarded`, which would cost every step a call.
            return self._tracker.draft(read_batch()) if self._tracker else None
        except Exception:
            logger.exception("ngramd has no drafts for this step")
            return None

    def share(self, row_drafts: "RowDrafts | None", batch: int) -> GroupDrafts:
        """Give every rank what `draft` returned on rank 0, as `[batch, k_max]`.

        Only the collective itself may raise: the engine's group is broken then, and to go on would
        let its ranks disagree.
        """
        try:
            self._broadcast.load(row_drafts)
        except Exception:
            logger.exception("ngramd could not hand over this step's drafts")
        self._broadcast.send()
        return self._broadcast.drafts(batch, self.k_max)

    @guarded("ngramd could not detach")
    def close(self) -> None:
        self._tracker = None
        if self._connection:
            self._connection.close()


def _connect(vllm_config: Any, options: ShimOptions) -> Connection:
    name = options.name or (DEFAULT_NAME if is_usable(DEFAULT_NAME) else None)
    sizing = _size_daemon(vllm_config, options)
    connection = Connection(name, sizing.workers, options.deadline_ms)
    if name:
        logger.info("ngramd attached to the running daemon %r", name)
    else:
        message = "ngramd started a private daemon %r with %d worker(s): %s"
        logger.info(message, connection.daemon_name, *sizing)
    return connection


def _size_daemon(vllm_config: Any, options: ShimOptions) -> Sizing:
    if options.workers is not None:
        return Sizing(options.workers, "the workers option says so")
    parallel = vllm_config.parallel_config
    ranks = getattr(parallel, "local_world_size", parallel.tensor_parallel_size)
    # The API server is a process too. So is the scheduler, unless it shares a lone rank's.
    engine_cpus = ranks + (1 if ranks == 1 else 2)
    replicas = getattr(parallel, "data_parallel_size_local", 1) or 1  # Each starts a daemon.
    batch_max = vllm_config.scheduler_config.max_num_seqs
    cpus = max(1, usable_cpus() // replicas)
    return size_private_daemon(batch_max, options.draft.drafter, cpus, engine_cpus)
