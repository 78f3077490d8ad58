"""Turn a decode batch into one that verifies trees. This has not run on a GPU."""

from typing import Any, Final

import torch
from sglang.kernels.ops.speculative.cache_locs import assign_extend_cache_locs_func
from sglang.kernels.ops.speculative.reconstruct_tree import reconstruct_indices_from_tree_mask_func
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from sglang.srt.speculative.spec_utils import prepare_mamba_track_for_verify
from sglang.srt.utils import is_cpu

from ngramd.integration.sglang.full_masks import build_full_masks
from ngramd.integration.sglang.proposer import ON_DEVICE, Trees

_NEEDS_FULL_MASKS: Final = not is_cpu()


def load_trees(batch: Any, trees: Trees, context_len: int) -> None:
    """Give the batch its nodes, their KV slots and their masks, without waiting for the device."""
    (size, nodes), lens = trees.tokens.shape, batch.seq_lens
    tokens = torch.from_numpy(trees.tokens).to(lens.device, non_blocking=True).flatten()
    masks = torch.from_numpy(trees.masks).to(lens.device, non_blocking=True).view(torch.bool)
    if nodes == 1 and trees.tokens.min() == ON_DEVICE:
        tokens = torch.where(tokens == ON_DEVICE, _read_newest_tokens(batch.spec_info), tokens)
    positions = torch.empty_like(tokens)
    indices, first_children, next_siblings = (tokens.new_empty(size, nodes) for _ in range(3))
    reconstruct_indices_from_tree_mask_func(
        masks.flatten(), lens, positions, indices, first_children, next_siblings, size, nodes
    )
    # Every node is verified, even past the context's end, where a model may have no position
    # embedding. The request ends before whatever such a node yields.
    positions.clamp_(max=context_len - 1)
    if _NEEDS_FULL_MASKS:
        masks = build_full_masks(masks, lens, _bound_histories(batch))
    slots = batch.req_to_token_pool.req_to_token
    batch.forward_mode, batch.input_ids = ForwardMode.TARGET_VERIFY, tokens
    batch.out_cache_loc = assign_extend_cache_locs_func(
        batch.req_pool_indices, slots, lens, lens + nodes, size, nodes, batch.device
    )
    prepare_mamba_track_for_verify(batch)
    batch.spec_info = NgramVerifyInput(
        tokens, masks.flatten(), positions, indices, first_children, next_siblings, nodes
    )


def read_pending(batch: Any, are_waiting: list[bool]) -> list[list[int]]:
    """Wait for the accepted tokens that, under overlap, are still only on the device."""
    if not any(are_waiting):
        return [[]] * len(are_waiting)
    rows = batch.spec_info.accept_tokens.view(len(are_waiting), -1).tolist()
    counts = batch.spec_info.accept_lens.tolist()
    return [
        row[:count] if is_waiting else []
        for row, count, is_waiting in zip(rows, counts, are_waiting, strict=True)
    ]


def pad_relay(relay: Any, nodes: int) -> None:
    """Pad a step's accepted tokens to `nodes`, since SGLang merges those of different steps."""
    if missing := nodes - relay.draft_token_num:
        rows = relay.accept_tokens.view(-1, relay.draft_token_num)
        relay.accept_tokens = torch.nn.functional.pad(rows, (0, missing)).flatten()
        relay.draft_token_num = nodes


def _read_newest_tokens(relay: Any) -> torch.Tensor:
    # A request that was prefilled by another server has accepted nothing here.
    last = (relay.accept_lens.long() - 1).clamp_(min=0).unsqueeze(1)
    newest: torch.Tensor = relay.accept_tokens.view(len(last), -1).gather(1, last)
    return newest.flatten()


def _bound_histories(batch: Any) -> int:
    """Return the histories' total length, or a bound on it if only the device knows it."""
    if batch.seq_lens_cpu is None:
        return sum(request.kv.kv_allocated_len - 1 for request in batch.reqs)
    return int(batch.seq_lens_cpu.sum())
