"""The shim for vLLM's V1 model runner: `method="custom_class"`."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from ngramd.integration.transfers import HOST
from ngramd.integration.vllm.core import ShimCore
from ngramd.integration.vllm.frames import check_runner, find_runner
from ngramd.integration.vllm.generations import METHOD, Generation, UnsupportedVllmError
from ngramd.integration.vllm.options import parse_options
from ngramd.integration.vllm.v1_rows import RowReader

# These executors read the drafts of TP rank 0 alone.
_ONE_SCHEDULER_BACKENDS: Final = ("uni", "mp")


class VllmProposer:
    """vLLM builds this on every TP rank of the last pipeline stage."""

    def __init__(self, vllm_config: Any) -> None:
        speculative, parallel = vllm_config.speculative_config, vllm_config.parallel_config
        additional = vllm_config.additional_config
        given = additional.get(METHOD) if isinstance(additional, dict) else None
        options = parse_options(given, speculative.num_speculative_tokens, Generation.V1)
        _refuse_recurrent_state(vllm_config.model_config)
        self._runner = find_runner(vllm_config)
        has_dynamic_k = bool(getattr(speculative, "num_speculative_tokens_per_batch_size", None))
        group = None
        if parallel.tensor_parallel_size > 1:
            from vllm.distributed import get_tp_group

            group = get_tp_group().cpu_group  # The drafts are wanted on the host.
        self._must_broadcast = (
            group is not None
            and parallel.distributed_executor_backend not in _ONE_SCHEDULER_BACKENDS
        )
        max_model_len = vllm_config.model_config.max_model_len
        self._core = ShimCore(vllm_config, options, group, HOST, max_model_len)
        self._rows = RowReader(self._runner, self._core, has_dynamic_k)

    def load_model(self, *_arguments: Any, **_options: Any) -> None:
        """There is no model, but this is the first call after the runner is built."""
        check_runner(self._runner)

    def propose(
        self,
        sampled_token_ids: list[list[int]],
        num_tokens_no_spec: NDArray[np.int32],
        token_ids_cpu: NDArray[np.int32],
        slot_mappings: Any = None,
    ) -> list[list[int]]:
        reader = self._rows
        with reader.lock:
            row_drafts = self._core.draft(
                lambda: reader.read_batch(sampled_token_ids, num_tokens_no_spec, token_ids_cpu)
            )
        if self._must_broadcast:
            return self._core.share(row_drafts, len(sampled_token_ids)).tolist()
        by_row = {}
        if row_drafts:
            rows, drafts = row_drafts
            if rows is None:
                return drafts.tolist()
            by_row = dict(zip(rows, drafts.tolist(), strict=True))
        return [by_row.get(row, []) for row in range(len(sampled_token_ids))]


def _refuse_recurrent_state(model_config: Any) -> None:
    """Padding the drafts would not do: the scheduler can still drop one for lack of budget."""
    if model_config.is_hybrid or model_config.is_attention_free:
        raise UnsupportedVllmError(
            "this model has recurrent layers, whose state the V1 model runner corrupts in a step "
            "with no draft (vLLM issue 39273), so ngramd will not draft for it. Upgrade to vLLM "
            "0.34 or later, or serve it without speculation."
        )
