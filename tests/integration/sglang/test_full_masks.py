"""The masks that SGLang's attention backends read on a GPU, built here on a CPU."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ngramd.integration.sglang.full_masks import build_full_masks


def oracle(masks, history_lens):
    flat = []
    for mask, length in zip(masks.tolist(), history_lens, strict=True):
        for row in mask:
            flat += [True] * length + row
    return flat


def random_masks(batch, nodes):
    bits = torch.rand(batch, nodes, nodes, generator=torch.Generator().manual_seed(0)) < 0.5
    return bits.tril() | torch.eye(nodes, dtype=torch.bool)


@pytest.mark.parametrize("nodes", [1, 2, 5, 33])
@pytest.mark.parametrize("spare", [0, 3])
def test_each_node_sees_its_history_and_then_what_its_mask_says(nodes, spare):
    for batch in (1, 2, 3):
        for lens in itertools.product((1, 2, 40), repeat=batch):
            masks = random_masks(batch, nodes)
            full = build_full_masks(masks, torch.tensor(lens), sum(lens) + spare)
            assert full.tolist() == oracle(masks, lens) + [True] * spare * nodes


def test_any_batch_takes_the_same_operations_with_no_floats_and_no_read_of_the_device():
    def list_operations(batch):
        # A tensor on the meta device has no values, so reading one raises.
        masks, lens = random_masks(batch, 8).to("meta"), torch.full((batch,), 100, device="meta")
        operations = []

        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, operation, _types, arguments, options=None):
                result = operation(*arguments, **options or {})
                operations.append((operation, result.dtype))
                return result

        with Recorder():
            build_full_masks(masks, lens, batch * 100)
        return operations

    assert list_operations(2) == list_operations(256)
    assert {dtype for _, dtype in list_operations(2)} == {torch.bool, torch.int64}
