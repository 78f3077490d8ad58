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
