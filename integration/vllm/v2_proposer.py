"""The shim for vLLM's V2 model runner: `method="ngramd"`. This has not run on a GPU.

It imports nothing of vLLM. `v2_speculator` makes it the class that vLLM wants.
"""

import functools
import re
from typing import Any, Final, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ngramd.integration.tracker import Batch
from ngramd.integration.transfers import CACHED_VIEWS_MAX, Download, new_buffer
from ngramd.integration.vllm.core import ShimCore
from ngramd.integration.vllm.frames import find_new_request
from ngramd.integration.vllm.guard import guarded, logger
from ngramd.integration.vllm.options import read_v2_options
from ngramd.shm.limits import PADDING

# `reset_state` cannot mark the warm-up's end, since it is not called where there is none.
_WARM_UP_ID: Final = re.compile("_.*warmup")
_HEADER_FIELDS: Final = 2  # `history_lens` and `new_counts`.


class V2Proposer:
    """Every TP rank of the last pipeline stage has one. Keys are request ids."""

    def __init__(
        self,
        vllm_config: Any,
        device: torch.device,
        req_states: Any,
        group: dist.ProcessGroup | None,
    ) -> None:
        options = read_v2_options(vllm_config.speculative_config)
        is_adaptive = vllm_config.speculative_config.enable_adaptive_verification
        # No length limit: all k places are filled anyway, and the scheduler cuts them.
        self._core = ShimCore(vllm_config, options, group, device, None, is_adaptive)
        # vLLM reads these two.
        self.enable_adaptive_verification = is_adaptive
        self.draft_token_confidence_probs = self._core.confidences
        batch_max, k_max = vllm_config.scheduler_config.max_num_seqs, self._core.k_max
        self._rows = RowReader(req_states, batch_max, k_max, device)
        drafts = new_buffer((batch_max, k_max), torch.int64, device)
        is_empty = new_buffer((batch_max, k_max), torch.bool, device)
        last_tokens = new_buffer((batch_max, 1), torch.int64, device)
        self._views = functools.lru_cache(CACHED_VIEWS_MAX)(
            lambda batch: (drafts[:batch], is_empty[:batch], last_tokens[:batch])
        )

    @guarded("ngramd will not draft for a request")
    def add_request(self, req_index: int, new_req_data: Any = None) -> None:
        """A new request, one with streamed input, or one that is back from preemption."""
        if not self._core.is_leader:
            return
        request = new_req_data or find_new_request()  # vLLM 0.34 gives no data.
        if request is None:
            logger.error("ngramd cannot see this vLLM's requests, and drafts none. Upgrade both.")
            return
        has_response = len(request.prefill_token_ids) > request.prompt_len
        if has_response and self._core.is_open(request.req_id):
            return
        self._core.finish(request.req_id)  # Even if the rest fails: its history is another's.
        sampling_params = None if _WARM_UP_ID.match(request.req_id) else request.sampling_params
        # The daemon indexes the prompt during the prefill. vLLM changes only the list's end.
        self._core.open(request.req_id, request.prefill_token_ids, sampling_params, borrow=True)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for request_id in finished_req_ids:
            self._core.finish(request_id)

    def reset_state(self) -> None:
        self._core.finish_all()

    def shutdown(self) -> None:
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
        # Now, while the device is still busy: after the wait for it, each call leaves it idle.
        torch.index_select(last_sampled, 0, input_batch.idx_mapping, out=last_tokens)
        k = self._core.k_max if num_speculative_tokens is None else num_speculative_tokens
        row_drafts = self._core.draft(lambda: self._rows.read_batch(input_batch, num_sampled, k))
        drafts.copy_(self._core.share(row_drafts, batch).tokens)
        # -1 would reach the embedding. vLLM's own drafters fill with the last token, too.
        torch.signbit(drafts, out=is_empty)
        return torch.where(is_empty, last_tokens, drafts, out=drafts)


class _Views(NamedTuple):
    """The buffers, cut to one batch size."""

    packed: torch.Tensor  # The next three, end to end.
    history_lens: torch.Tensor
    new_counts: torch.Tensor
    new_tokens: torch.Tensor
    starts: torch.Tensor  # Of each row's new tokens, in the flattened histories.
    starts_column: torch.Tensor
    positions: torch.Tensor


class RowReader:
    """Brings a step's sampled tokens from the runner's tensors to the host, in one copy."""

    def __init__(self, req_states: Any, batch_max: int, k_max: int, device: torch.device) -> None:
        self._states = req_states
        width = k_max + 1  # A whole draft, and the model's own token.
        self._columns = np.arange(width, dtype=np.int32)
        self._device_columns = torch.arange(width, device=device)
        self._packed = new_buffer((batch_max * (_HEADER_FIELDS + width),), torch.int32, device)
        self._starts = new_buffer((batch_max,), torch.int64, device)
        self._positions = new_buffer((batch_max, width), torch.int64, device)
        self._download = Download(self._packed.nbytes, device)
        self._views = functools.lru_cache(CACHED_VIEWS_MAX)(self._cut_views)

    def read_batch(self, input_batch: Any, num_sampled: torch.Tensor, k: int) -> Batch:
        batch = input_batch.num_reqs
        packed = self._download.read(self._pack(input_batch.idx_mapping, num_sampled, batch))
        new_counts = packed[batch : _HEADER_FIELDS * batch]
        new_tokens = packed[_HEADER_FIELDS * batch :].reshape(batch, len(self._columns))
        np.putmask(new_tokens, self._columns >= new_counts[:, None], PADDING)

        def read_history(row: int, length: int) -> Any:
            slot = int(input_batch.idx_mapping_np[row])
            return self._states.all_token_ids.gpu[slot, :length].cpu().numpy()

        keys, history_lens = list(input_batch.req_ids), packed[:batch].tolist()
        return Batch(keys, history_lens, new_counts.tolist(), new_tokens, k, read_history)

    def _pack(self, slots: torch.Tensor, num_sampled: torch.Tensor, batch: int) -> torch.Tensor:
        """These are queued behind the forward pass, so they add little to the wait for it."""
        views = self._views(batch)
        histories = self._states.all_token_ids.gpu
        torch.index_select(self._states.total_len.gpu, 0, slots, out=views.history_lens)
        views.new_counts.copy_(num_sampled)
        torch.sub(views.history_lens, views.new_counts, out=views.starts)
        views.starts.add_(slots, alpha=histories.shape[1])
        torch.add(views.starts_column, self._device_columns, out=views.positions)
        views.positions.clamp_(max=histories.numel() - 1)  # The last slot has no row after it.
        torch.take(histories, views.positions, out=views.new_tokens)
        return views.packed

    def _cut_views(self, batch: int) -> _Views:
        width = len(self._columns)
        packed = self._packed[: batch * (_HEADER_FIELDS + width)]
        history_lens, new_counts = packed[: _HEADER_FIELDS * batch].view(_HEADER_FIELDS, batch)
        new_tokens = packed[_HEADER_FIELDS * batch :].view(batch, width)
        starts = self._starts[:batch]
        positions = self._positions[:batch]
        return _Views(
            packed, history_lens, new_counts, new_tokens, starts, starts[:, None], positions
        )
