"""How many graphs each width gets."""

import pytest

from ngramd.integration.sglang.sizes import GRAPH_TOKENS_MAX, limit_graph_tokens, thin_out_graphs


@pytest.mark.parametrize("nodes", [2, 4, 8, 16, 33])
def test_a_few_graphs_serve_every_batch_with_little_padding(nodes):
    batches = range(1, GRAPH_TOKENS_MAX // nodes + 1)
    kept = thin_out_graphs(batches, nodes)
    assert len(kept) <= 24
    for batch in batches:
        padded = min(one for one in kept if one >= batch) * nodes
        assert padded - batch * nodes < max(padded / 8, 16)


def test_the_graphs_buffers_take_a_quarter_of_the_free_memory_at_most():
    assert limit_graph_tokens(8e9, widths=5, bytes_per_token=1_000_000) == 400
    assert limit_graph_tokens(8e9, widths=5, bytes_per_token=1000) == GRAPH_TOKENS_MAX
