"""As much of vLLM's V2 model runner as a speculator sees, for running one without a model."""

import array
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.support.stand_in_runner import new_sampling_params


class PlannedStep(NamedTuple):
    input_batch: Any
    num_sampled: torch.Tensor
    # These have an item for each sampled token.
    token_slots: torch.Tensor
    token_offsets: torch.Tensor
    tokens: torch.Tensor


class StandInV2Runner:
    def __init__(self, vllm_config: Any, device: torch.device, build: Callable[..., Any]) -> None:
        """`build` is a speculator's class, or takes the same arguments."""
        self._device = device
        batch_max = vllm_config.scheduler_config.max_num_seqs
        shape = (batch_max, vllm_config.model_config.max_model_len)
        self.histories = torch.zeros(shape, dtype=torch.int32, device=device)
        self.history_lens = torch.zeros(batch_max, dtype=torch.int32, device=device)
        self._last_sampled = torch.zeros((batch_max, 1), dtype=torch.int64, device=device)
        self.slots: dict[str, int] = {}
        self._free_slots = list(range(batch_max))
        req_states = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=self.histories),
            total_len=SimpleNamespace(gpu=self.history_lens),
        )
        self.speculator = build(vllm_config, device, req_states)

    def add(
        self,
        request_id: str,
        tokens: list[int],
        prompt_len: int | None = None,
        extra_args: Any = None,
        sampling: dict[str, Any] | None = None,
    ) -> None:
        """With a `prompt_len`, the rest of the tokens are a response from before a preemption."""
        self.preempt(request_id)
        self.slots[request_id] = slot = self._free_slots.pop()
        self.histories[slot, : len(tokens)] = torch.tensor(tokens)
        self.history_lens[slot] = len(tokens)
        new_req_data = SimpleNamespace(
            req_id=request_id,
            prefill_token_ids=array.array("i", tokens),
            prompt_len=len(tokens) if prompt_len is None else prompt_len,
            sampling_params=new_sampling_params(extra_args, **sampling or {}),
        )
        self.speculator.add_request(slot, new_req_data)

    def preempt(self, request_id: str) -> None:
        if request_id in self.slots:
            self._free_slots.append(self.slots.pop(request_id))

    def finish(self, request_id: str) -> None:
        self.speculator.on_requests_finished({request_id})
        self.preempt(request_id)

    def plan_step(self, sampled: dict[str, list[int]]) -> PlannedStep:
        """Put a step's tokens on the device, so that to run it needs no copy."""
        slots = np.array([self.slots[request_id] for request_id in sampled], np.int64)
        counts = list(map(len, sampled.values()))
        rows = [row for row, count in enumerate(counts) for _ in range(count)]
        offsets = [offset for count in counts for offset in range(count)]
        tokens = [token for new_tokens in sampled.values() for token in new_tokens]

        def on_device(values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.tensor(values, dtype=dtype, device=self._device)

        verified = np.maximum(counts, 1).astype(np.int32) - 1
        input_batch = SimpleNamespace(
            num_reqs=len(slots),
            req_ids=list(sampled),
            idx_mapping=on_device(slots),
            idx_mapping_np=slots,
            # A row that samples nothing has one token of its prefill left.
            is_prefilling_np=np.equal(counts, 0),
            prefill_len_np=np.equal(counts, 0) + 1,
            num_computed_prefill_tokens_np=np.zeros(len(slots), np.int32),
            num_scheduled_tokens=verified + 1,
            num_tokens=len(slots) + int(verified.sum()),
            num_draft_tokens=int(verified.sum()),
            num_draft_tokens_per_req=verified,
        )
        return PlannedStep(
            input_batch,
            on_device(counts, torch.int32),
            on_device(slots[rows]),
            on_device(offsets),
            on_device(tokens, torch.int32),
        )

    def sample(self, step: PlannedStep) -> None:
        positions = self.history_lens[step.token_slots] + step.token_offsets
        self.histories[step.token_slots, positions] = step.tokens
        slots = step.input_batch.idx_mapping
        self.history_lens.index_add_(0, slots, step.num_sampled)
        self._last_sampled[slots, 0] = self.histories[slots, self.history_lens[slots] - 1].long()

    def propose(self, step: PlannedStep, **options: Any) -> torch.Tensor:
        arguments = (step.input_batch, None, None, None, None, step.num_sampled, None)
        drafts: torch.Tensor = self.speculator.propose(
            *arguments, self._last_sampled, None, None, None, **options
        )
        return drafts
