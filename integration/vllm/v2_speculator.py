"""The V2 shim as the `BaseSpeculator` that vLLM builds."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from ngramd.integration.vllm.v2_proposer import V2Proposer


class NgramdSpeculator(V2Proposer, BaseSpeculator):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states, get_tp_group().device_group)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """No graphs: the drafts come from the host."""

    def capture(self) -> None:
        """Likewise."""

    def propose(self, *arguments: Any, **options: Any) -> torch.Tensor:
        with gpu_sync_allowed():  # Or VLLM_GPU_SYNC_CHECK takes rank 0's wait for a mistake.
            return super().propose(*arguments, **options)

    def shutdown(self) -> None:
        super().shutdown()
        BaseSpeculator.shutdown(self)
