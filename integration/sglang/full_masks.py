"""Widen trees' masks to their histories, as SGLang's attention backends for GPUs read them."""

import torch


def build_full_masks(
    masks: torch.Tensor, history_lens: torch.Tensor, history_total: int
) -> torch.Tensor:
    """Return a flat row for each node: True for every token of its history, and then its own mask.

    `masks` is bool `[batch, nodes, nodes]`. `history_total` is the sum of `history_lens`, which
    the caller gives so that the host need not wait for the device. It may be more than that.
    """
    batch, nodes, _ = masks.shape
    full = masks.new_ones((history_total + batch * nodes) * nodes)
    if nodes > 1:  # A lone root sees everything.
        row_ends = (history_lens + nodes).unsqueeze(1).expand(batch, nodes).flatten().cumsum(0)
        columns = row_ends.unsqueeze(1) + torch.arange(-nodes, 0, device=masks.device)
        full.scatter_(0, columns.flatten(), masks.flatten())
    return full
