"""Accept drafts by sampling the model's own token at every node. This has not run on a GPU.

A draft is kept as far as it equals those samples. So each token comes from the sampler of plain
decoding, given the tokens before it, and the draft decides only how many a step yields.

SGLang's own rule takes the argmax on ROCm, XPU and CPU, whatever the temperature. On CUDA it is
exact, but what it draws from a seed depends on the draft.
"""

import dataclasses
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.layers.dp_attention import get_dp_tp_group
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.sampling.verify_accept import TreeAccept
from sglang.srt.speculative.eagle_utils import verify_tree_greedy_func

_NODES_PER_CALL: Final = 512  # The sampler makes several copies of its logits.
_ROW_FIELDS: Final = ("temperatures", "top_ps", "top_ks", "min_ps", "sampling_seeds")


def accept_sampled(
    sampler: Any, logits: torch.Tensor, sampling_info: Any, trees: Any, keeps_logits: bool
) -> Any:
    """Return SGLang's `TreeAccept`. The logits already have each node's penalties and masks."""
    shape = (-1, trees.draft_token_num)
    sampled = _sample_nodes(sampler, logits, sampling_info, trees, keeps_logits)
    if trees.draft_token_num > 1 and (group := get_dp_tp_group()).world_size > 1:
        group.broadcast(sampled, src=0)  # Ranks that accept different lengths would hang.
    sampled = sampled.view(shape)
    tokens, accepted_nodes, accepted_drafts = verify_tree_greedy_func(
        predicts=sampled.new_zeros(sampled.numel(), dtype=torch.int32),
        accept_index=torch.full_like(sampled, -1, dtype=torch.int32),
        accept_token_num=sampled.new_empty(len(sampled), dtype=torch.int32),
        candidates=trees.draft_token.view(shape),
        retrieve_index=trees.retrieve_index,
        retrieve_next_token=trees.retrieve_next_token,
        retrieve_next_sibling=trees.retrieve_next_sibling,
        target_predict=sampled,
    )
    return TreeAccept(tokens=tokens, accept_lens=accepted_drafts + 1, accept_index=accepted_nodes)


def has_seeded_row(has_seed: NDArray[np.bool_], top_ks: NDArray[np.int32]) -> bool:
    """Return whether a request samples with its own seed, which SGLang ignores under drafts."""
    return bool(has_seed[top_ks > 1].any())


def _sample_nodes(
    sampler: Any, logits: torch.Tensor, sampling_info: Any, trees: Any, keeps_logits: bool
) -> torch.Tensor:
    by_node = {
        name: values.repeat_interleave(trees.draft_token_num, dim=0)
        for name in _ROW_FIELDS
        if (values := getattr(sampling_info, name)) is not None
    }
    parts = []
    for start in range(0, len(logits), _NODES_PER_CALL):
        nodes = slice(start, start + _NODES_PER_CALL)
        fields = {name: values[nodes] for name, values in by_node.items()}
        # `request_filtered_rows` counts requests, not nodes, and its filters are already neutral.
        info = dataclasses.replace(sampling_info, request_filtered_rows=None, **fields)
        # The sampler overwrites its logits, and any logprobs are taken from them later.
        output = LogitsProcessorOutput(logits[nodes].clone() if keeps_logits else logits[nodes])
        parts.append(sampler(output, info, False, [], [], trees.positions[nodes]))
    return torch.cat(parts).long()
