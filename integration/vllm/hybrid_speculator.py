"""Mix the hybrid into the class of vLLM's draft head. This has not run on a GPU.

The runner loads, captures and sizes a head by its class, so a wrapper around it would not do.
"""

import inspect
from typing import Any, Final

import torch
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from ngramd.integration.vllm.heads import read_head_len
from ngramd.integration.vllm.hybrid_proposer import HybridProposer
from ngramd.integration.vllm.v2_speculator import describe_ranks, send_plans_of

# A head's confidences gain about 1%. They take two kernels per token, which is as much of a small
# model's step.
CONFIDENCES_HIDDEN_SIZE_MIN: Final = 4096
_PROPOSE_PARAMETERS: Final = list(inspect.signature(BaseSpeculator.propose).parameters)[1:]


class HybridSpeculator(BaseSpeculator):  # type: ignore[misc]
    def __new__(cls, vllm_config: Any, device: torch.device, req_states: Any) -> Any:
        head = resolve_obj_by_qualname(vllm_config.speculative_config.speculator_config.head_class)
        return object.__new__(type(head.__name__, (cls, head), {}))

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device)
        spec, batch_max = vllm_config.speculative_config, vllm_config.scheduler_config.max_num_seqs
        self._head_len = head_len = read_head_len(spec)
        table = spec.num_speculative_tokens_per_batch_size or [(1, batch_max, head_len)]
        self._head_lens = build_dynamic_sd_schedule_lookup(table, batch_max, head_len)
        # The estimator gives the head's confidences. It needs the logits of each pass.
        has_logits = spec.speculator_config.one_token_draft_decodes
        is_large = vllm_config.model_config.get_hidden_size() >= CONFIDENCES_HIDDEN_SIZE_MIN
        self.use_acceptance_estimator = (
            is_large and has_logits and not spec.use_local_argmax_reduction
        )
        self._ngramd = HybridProposer(vllm_config, device, req_states, *describe_ranks())
        send_plans_of(self._ngramd)

    def load_model(self, target_model: Any) -> None:
        super().load_model(target_model)
        if estimator := self.acceptance_estimator:  # It then gives the likeliest token's share.
            estimator.slope.fill_(1)
            estimator.intercepts.zero_()

    def observe_verification(self, *_outcome: Any) -> None:
        """Keep the estimator from learning, since the verified tokens may not be the head's."""

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        self._ngramd.init_cudagraph_manager(cudagraph_mode)

    def add_request(self, req_index: int, *request: Any) -> None:
        super().add_request(req_index, *request)
        self._ngramd.add_request(req_index, *request)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        super().on_requests_finished(finished_req_ids)
        self._ngramd.on_requests_finished(finished_req_ids)

    def reset_state(self) -> None:
        super().reset_state()
        self._ngramd.reset_state()

    def shutdown(self) -> None:
        self._ngramd.shutdown()
        super().shutdown()

    def propose(self, *arguments: Any, **options: Any) -> torch.Tensor:
        options |= zip(_PROPOSE_PARAMETERS, arguments, strict=False)
        k = options.pop("num_speculative_tokens", None)
        k, batch = self.num_speculative_steps if k is None else k, options["input_batch"]
        propose = super().propose
        if options.get("dummy_run"):
            drafts: torch.Tensor = propose(**options, num_speculative_tokens=min(k, self._head_len))
            return drafts
        head_len = min(k, self._head_lens[batch.num_reqs])

        def run_head() -> tuple[torch.Tensor, torch.Tensor | None]:
            tokens = propose(**options, num_speculative_tokens=head_len)
            return tokens, self.draft_token_confidence_probs if self.acceptance_estimator else None

        sampled, dp_sync_state = options["num_sampled"], options.get("dp_sync_state")
        with gpu_sync_allowed():
            return self._ngramd.propose_beside(
                run_head, head_len, batch, sampled, dp_sync_state, k if head_len else 0
            )

    def _fused_multi_step_decode(self, *arguments: Any, **options: Any) -> None:
        """Capture the head's passes at its own length. vLLM would capture all k."""
        if steps := options.get("num_speculative_steps"):
            options["num_speculative_steps"] = min(steps, self._head_len)
        super()._fused_multi_step_decode(*arguments, **options)
