"""Adapt ngramd to vLLM's V2 model runner, as `method="ngramd"`. This has not run on a GPU.

It imports nothing of vLLM. `v2_speculator.py` combines it with vLLM's base class.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, Final

import torch
import torch.distributed as dist

from ngramd.integration.core.adapter import AdapterCore
from ngramd.integration.core.async_steps import AsyncStepRing
from ngramd.integration.distributed.broadcast import DraftBroadcast
from ngramd.integration.distributed.transfers import CACHED_VIEWS_MAX, new_buffer
from ngramd.integration.vllm.engine import describe_engine, describe_sampling, logger
from ngramd.integration.vllm.frames import find_new_request
from ngramd.integration.vllm.options import read_v2_options

# Warm-up requests are known by id. `reset_state` follows a warm-up, but there may not be one.
_WARM_UP_ID: Final = re.compile("_.*warmup")
_HEADER_FIELDS: Final = 2  # Each row has a history length and a count of new tokens.
_CONFIDENTIAL_FAULT: Final = (
    "under Confidential Computing, vLLM's copies do not keep the stream's order"
)
_FIXED_WIDTH_ADVICE: Final = (
    "ngramd cannot shorten what this runner verifies: %d positions per request, drafted or not. "
    "For heavy loads, set enable_adaptive_verification or num_speculative_tokens_per_batch_size"
)


class V2Proposer:
    """Propose drafts for the V2 runner. Every TP rank of the last pipeline stage has one."""

    def __init__(
        self,
        vllm_config: Any,
        device: torch.device,
        req_states: Any,
        group: dist.ProcessGroup | None,
        send: Callable[[torch.Tensor], object] | None = None,
        is_confidential: bool = False,
    ) -> None:
        """Attach on rank 0. `DraftBroadcast` explains `group` and `send`."""
        speculative = vllm_config.speculative_config
        options = read_v2_options(speculative)
        is_adaptive = speculative.enable_adaptive_verification
        batch_max = vllm_config.scheduler_config.max_num_seqs
        self._k_max = k_max = speculative.num_speculative_tokens
        self._broadcast = DraftBroadcast(group, batch_max, k_max, device, is_adaptive, send)
        # Drafts need no length limit: all k positions are filled anyway, and the scheduler cuts.
        engine = describe_engine(vllm_config, None, can_trim=False)
        self._core = AdapterCore(engine, options, self._broadcast)
        self._async_steps: AsyncStepRing | None = None
        with self._broadcast.shared_failure():
            if self._core.is_attached:
                depth = vllm_config.max_concurrent_batches
                self._async_steps = AsyncStepRing(
                    self._core.client, self._broadcast, device, depth, logger
                )
                fault = None if options.stream_ordered else "stream_ordered is false"
                self._async_steps.choose_ordering(_CONFIDENTIAL_FAULT if is_confidential else fault)
                if not is_adaptive:
                    logger.info(_FIXED_WIDTH_ADVICE, k_max)
        # vLLM reads these two.
        self.enable_adaptive_verification = is_adaptive
        self.draft_token_confidence_probs = self._broadcast.confidences
        self._rows = RowReader(req_states, batch_max, k_max, device)
        drafts = new_buffer((batch_max, k_max), torch.int64, device)
        is_empty = new_buffer((batch_max, k_max), torch.bool, device)
        last_tokens = new_buffer((batch_max, 1), torch.int64, device)
        self._views = functools.lru_cache(CACHED_VIEWS_MAX)(
            lambda batch: (drafts[:batch], is_empty[:batch], last_tokens[:batch])
        )

    def add_request(self, req_index: int, new_req_data: Any = None) -> None:
        """Open a request that is new, has streamed input, or is back from preemption."""
        with self._core.guard("ngramd will not draft for a request"):
            if not (self._async_steps and self._core.is_attached):
                return
            request = new_req_data or find_new_request()  # vLLM 0.34 gives no data.
            if request is None:
                logger.error(
                    "ngramd cannot see this vLLM's requests, and drafts none. Upgrade both."
                )
                return
            self._async_steps.make_room()
            key, history = request.req_id, request.prefill_token_ids
            if len(history) > request.prompt_len and self._core.is_open(key):
                self._core.resume(key, history)  # A step in flight may have been thrown away.
                return
            self._core.finish(key)  # The old history must go, even if what follows fails.
            sampling = None if _WARM_UP_ID.match(key) else describe_sampling(request)
            # The daemon indexes the prompt during the prefill. vLLM changes only the list's end.
            self._core.open(key, history, request.prompt_len, sampling, borrow=True)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        with self._core.guard("ngramd could not end a request"):
            if self._async_steps and self._core.is_attached:
                for request_id in finished_req_ids:
                    self._async_steps.make_room()
                    self._async_steps.out_of_sync.discard(request_id)
                    self._core.finish(request_id)
                if self._core.is_idle():
                    self._async_steps.run_deferred()

    def reset_state(self) -> None:
        with self._core.guard("ngramd could not end its requests"):
            if self._async_steps and self._core.is_attached:
                self._async_steps.retire_all()
                self._async_steps.out_of_sync.clear()
                self._core.finish_all()

    def shutdown(self) -> None:
        if self._async_steps:
            with self._core.guard("ngramd could not wait for its last steps"):
                self._async_steps.close()
        self._core.close()

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        num_rejected: Any,
        last_sampled: torch.Tensor,
        *_unused: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **_also_unused: Any,
    ) -> torch.Tensor:
        batch = input_batch.num_reqs
        drafts, is_empty, last_tokens = self._views(batch)
        if dummy_run:
            return drafts
        torch.index_select(last_sampled, 0, input_batch.idx_mapping, out=last_tokens)
        k = self._k_max if num_speculative_tokens is None else num_speculative_tokens
        samples = _samples_any(input_batch)  # Every rank knows both, so all skip the same steps.
        if self._async_steps and self._core.is_attached:
            self._queue_step(self._async_steps, input_batch, num_sampled, k if samples else None)
        # -1 would reach the embedding. vLLM's own drafters fill with the last token, too.
        if not (k and samples):
            self._broadcast.confidences.zero_()
            return drafts.copy_(last_tokens)
        # Only this may raise: the engine's group is broken then, and its ranks would disagree.
        self._broadcast.send()
        drafts.copy_(self._broadcast.drafts(batch, self._k_max).tokens)
        torch.signbit(drafts, out=is_empty)
        return torch.where(is_empty, last_tokens, drafts, out=drafts)

    def _queue_step(
        self, async_steps: AsyncStepRing, input_batch: Any, counts: torch.Tensor, k: int | None
    ) -> None:
        """Queue rank 0's async step. A `k` of None means that no row has sampled anything."""
        core = self._core
        try:
            async_steps.make_room()
            if k is None:
                core.client.flush()
                return
            keys = list(input_batch.req_ids)
            for row, key in enumerate(keys if async_steps.out_of_sync else ()):
                if key in async_steps.out_of_sync and core.is_open(key):
                    async_steps.out_of_sync.remove(key)
                    core.resume(key, self._rows.read_old_history(input_batch, counts, row))
            async_steps.step(self._rows.pack(input_batch, counts), keys, core.handles_of(keys), k)
        except Exception:
            logger.exception("ngramd has no drafts for this step")
            self._broadcast.load(None)


def _samples_any(input_batch: Any) -> bool:
    """Return whether any row samples, which a chunk of a prefill does only if it is the last."""
    if not input_batch.is_prefilling_np.all():
        return True
    reached = input_batch.num_computed_prefill_tokens_np + input_batch.num_scheduled_tokens
    return bool((reached >= input_batch.prefill_len_np).any())


class _Views:
    """Slice the reader's buffers to one batch size."""

    def __init__(
        self, packed: torch.Tensor, starts: torch.Tensor, positions: torch.Tensor, batch: int
    ) -> None:
        width = positions.shape[1]
        self.packed = packed[: batch * (_HEADER_FIELDS + width)]  # The next three, end to end.
        self.history_lens, self.new_counts = packed[:batch], packed[batch : 2 * batch]
        self.new_tokens = self.packed[_HEADER_FIELDS * batch :].view(batch, width)
        self.starts = starts[:batch]  # Where each row's new tokens start in the flat histories.
        self.starts_column, self.positions = self.starts[:, None], positions[:batch]


class RowReader:
    """Gather a step's new tokens from the runner's tensors, laid out as `AsyncStep.sampled`."""

    def __init__(self, req_states: Any, batch_max: int, k_max: int, device: torch.device) -> None:
        self._states = req_states
        width = k_max + 1  # A step yields at most a whole draft and the model's own token.
        self._columns = torch.arange(width, device=device)
        packed = new_buffer((batch_max * (_HEADER_FIELDS + width),), torch.int32, device)
        starts = new_buffer((batch_max,), torch.int64, device)
        positions = new_buffer((batch_max, width), torch.int64, device)
        self._views = functools.lru_cache(CACHED_VIEWS_MAX)(
            lambda batch: _Views(packed, starts, positions, batch)
        )

    def read_old_history(self, input_batch: Any, num_sampled: torch.Tensor, row: int) -> Any:
        """Return a row's history without this step's tokens. This waits for the device."""
        slot = int(input_batch.idx_mapping_np[row])
        length = int(self._states.total_len.gpu[slot]) - int(num_sampled[row])
        return self._states.all_token_ids.gpu[slot, :length].cpu().numpy()

    def pack(self, input_batch: Any, num_sampled: torch.Tensor) -> torch.Tensor:
        slots, views = input_batch.idx_mapping, self._views(input_batch.num_reqs)
        histories = self._states.all_token_ids.gpu
        torch.index_select(self._states.total_len.gpu, 0, slots, out=views.history_lens)
        views.new_counts.copy_(num_sampled)
        torch.sub(views.history_lens, views.new_counts, out=views.starts)
        views.starts.add_(slots, alpha=histories.shape[1])
        torch.add(views.starts_column, self._columns, out=views.positions)
        views.positions.clamp_(max=histories.numel() - 1)  # The last slot has no row after it.
        torch.take(histories, views.positions, out=views.new_tokens)
        return views.packed
