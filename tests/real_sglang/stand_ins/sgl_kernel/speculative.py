import torch


def reconstruct_indices_from_tree_mask(
    masks, history_lens, positions, indices, first_children, next_siblings, batch, nodes
):
    masks = masks.view(batch, nodes, nodes)
    positions[:] = (masks.sum(2) - 1 + history_lens[:, None]).flatten()
    indices[:] = torch.arange(batch * nodes).view(batch, nodes)
    first_children[:] = next_siblings[:] = -1
    for row, node in ((row, node) for row in range(batch) for node in range(nodes - 1, 0, -1)):
        parent = masks[row, node, :node].nonzero().max()
        next_siblings[row, node] = first_children[row, parent]
        first_children[row, parent] = node
