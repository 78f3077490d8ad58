"""The shim for vLLM's V2 model runner: `method="ngramd"`."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from ngramd.integration.shims.core import ShimCore
from ngramd.integration.shims.options import read_v2_options
from ngramd.integration.shims.tracker import Step


class NgramdSpeculator(BaseSpeculator):  # type: ignore[misc]
    """vLLM builds this on every TP rank of the last pipeline stage. Keys are request ids."""

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        options = read_v2_options(vllm_config.speculative_config)
        # No length limit: all k places are filled anyway, and the scheduler cuts them.
        self._core = ShimCore(vllm_config, options, get_tp_group().device_group, device, None)
        self._states = req_states
        k_max = self._core.k_max
        batch_max = vllm_config.scheduler_config.max_num_seqs
        self._dummy_drafts = torch.zeros((batch_max, k_max), dtype=torch.int64, device=device)
        self._last_positions = torch.arange(-(k_max + 1), 0, device=device)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """No graphs: the drafts come from the host."""

    def capture(self) -> None:
        """Likewise."""

    def add_request(self, req_index: int, new_req_data: Any = None) -> None:
        """A new request, or one that is back from preemption. vLLM 0.34 gives no data."""
        request_id = self._states.index_to_req_id[req_index]
        if new_req_data is None:
            self._core.finish(request_id)
        else:  # The daemon indexes the prompt during the prefill.
            self._core.open(request_id, new_req_data.prefill_token_ids)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for request_id in finished_req_ids:
            self._core.finish(request_id)

    def reset_state(self) -> None:
        self._core.finish_all()

    def shutdown(self) -> None:
        self._core.close()
        super().shutdown()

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
        if dummy_run:
            return self._dummy_drafts[:batch]
        k = self._core.k_max if num_speculative_tokens is None else num_speculative_tokens
        drafts = self._core.draft_together(
            lambda: self._read_step(input_batch, num_sampled, k), batch
        ).tokens
        # -1 would reach the embedding. vLLM's own drafters fill with the last token, too.
        filling = last_sampled.view(-1, 1)[input_batch.idx_mapping[:batch]]
        return torch.where(drafts < 0, filling, drafts)

    def _read_step(self, input_batch: Any, num_sampled: torch.Tensor, k: int) -> Step:
        batch = input_batch.num_reqs
        slots = input_batch.idx_mapping[:batch, None]
        histories = self._states.all_token_ids.gpu
        lengths = self._states.total_len.gpu[slots]
        last_tokens = histories[slots, (lengths + self._last_positions).clamp_(min=0)]
        # One tensor, for one wait on the device.
        rows = torch.cat([lengths, num_sampled[:batch, None], last_tokens], dim=1).tolist()
        return Step(
            input_batch.req_ids,
            [row[0] for row in rows],
            [row[len(row) - row[1] :] for row in rows],
            k,
            lambda row, length: histories[int(input_batch.idx_mapping_np[row]), :length].cpu(),
        )
