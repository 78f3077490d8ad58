"""The compiled operations that SGLang's CPU path needs to sample and verify, in plain torch.

Every other name can be imported, and raises if it is called.
"""

import ctypes

import numpy as np
import torch


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def hash_seeds(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Not MurmurHash, but likewise a function of the seed, the position and the column alone."""
    rows = map(np.random.default_rng, zip(seeds.tolist(), positions.tolist(), strict=True))
    return torch.from_numpy(np.stack([row.integers(1 << 32, size=len(columns)) for row in rows]))


def assign_extend_cache_locs_cpu(rows, slots, starts, ends, out, _width):
    filled = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        out[filled : filled + end - start] = slots[row, start:end]
        filled += end - start


def assign_draft_cache_locs_contiguous_cpu(rows, slots, starts, out, width, topk, steps):
    assign_extend_cache_locs_cpu(rows, slots, starts, starts + topk * steps, out, width)


def build_tree_kernel_efficient_cpu(
    parents, chosen, history_lens, masks, positions, indices, first_children, _siblings, *shape
):
    """It takes only chains. `masks` comes filled with ones, and the links with -1."""
    (topk, steps, nodes, mask_mode), batch = shape, len(history_lens)
    assert (topk, steps) == (1, nodes - 1)
    assert chosen.tolist() == [list(range(steps))] * batch
    assert steps == 1 or parents.tolist() == [list(range(-1, steps - 1))] * batch
    positions[:] = (history_lens[:, None] + torch.arange(nodes)).flatten()
    indices[:] = torch.arange(batch * nodes).view(batch, nodes)
    first_children[:, :-1] = torch.arange(1, nodes)
    masked_lens = (history_lens * (mask_mode.name == "FULL_MASK")).tolist()
    sizes = [nodes * (length + nodes) for length in masked_lens]
    for mask, length in zip(masks[: sum(sizes)].split(sizes), masked_lens, strict=True):
        mask.view(nodes, -1).tril_(length)


def fill_bonus_tokens_cpu(tokens, counts, out, width):
    out[:] = tokens.view(-1, width)[torch.arange(len(counts)), counts.long() - 1]


def assign_req_to_token_pool_cpu(rows, slots, starts, ends, given, _width):
    used = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        slots[row, start:end] = given[used : used + end - start]
        used += end - start


def fill_accept_out_cache_loc_cpu(accepted_nodes, slots, out):
    nodes = accepted_nodes[accepted_nodes >= 0].long()
    out[: len(nodes)] = slots[nodes]


def copy_all_layer_kv_cache_cpu(buffers, slot_sizes, targets, sources):
    for buffer, size in zip(buffers.tolist(), slot_sizes.tolist(), strict=True):
        saved = [ctypes.string_at(buffer + slot * size, size) for slot in sources.tolist()]
        for slot, value in zip(targets.tolist(), saved, strict=True):
            ctypes.memmove(buffer + slot * size, value, size)


def verify_tree_greedy_cpu(
    predicts,
    accept_index,
    accept_token_num,
    candidates,
    retrive_index,
    retrive_next_token,
    retrive_next_sibling,
    target_predict,
):
    for row, tokens in enumerate(candidates.tolist()):
        node, depth, choices = 0, 0, target_predict.view(len(candidates), -1)[row].tolist()
        while True:
            accept_index[row, depth] = retrive_index[row, node]
            predicts[retrive_index[row, node]] = choices[node]
            child = int(retrive_next_token[row, node])
            while child >= 0 and tokens[child] != choices[node]:
                child = int(retrive_next_sibling[row, child])
            if child < 0:
                break
            node, depth = child, depth + 1
        accept_token_num[row] = depth


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*_arguments, **_options):
        raise NotImplementedError(f"the rig has no sgl_kernel.{name}")

    return absent
