"""How many graphs each width gets."""

from ngramd.integration.sglang.sizes import GRAPH_TOKENS_MAX, limit_graph_tokens, thin_out_graphs


def test_a_few_graphs_serve_every_batch_with_little_padding():
    kept = thin_out_graphs(range(1, 257))
    assert len(kept) < 32
    for batch in range(1, 257):
        padded = min(one for one in kept if one >= batch)
        assert padded - batch < padded / 8


def test_the_graphs_buffers_take_a_quarter_of_the_free_memory_at_most():
    assert limit_graph_tokens(8e9, widths=5, bytes_per_token=1_000_000) == 400
    assert limit_graph_tokens(8e9, widths=5, bytes_per_token=1000) == GRAPH_TOKENS_MAX
