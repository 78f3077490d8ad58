"""Fit the sizes of steps and of CUDA graphs to the free memory. This imports nothing of SGLang."""

from collections.abc import Sequence
from typing import Final

DEFAULT_NODES: Final = 33  # This is the ceiling where a high one costs little.
STOCK_NODES: Final = 12  # This is the ceiling elsewhere, and the default of SGLang's NGRAM.
# A larger step keeps a GPU busy for longer than it takes to launch its kernels one by one.
GRAPH_TOKENS_MAX: Final = 1024
ACTIVATION_TOKENS_MIN: Final = 2048  # SGLang leaves room for this many, or for a prefill chunk.
_GRAPH_MEMORY_SHARE: Final = 0.25
_PADDING_SHARE: Final = 1 / 8
_BYTES_PER_LOGIT: Final = 16  # A request that asks for logprobs needs four float32 copies.


def count_tokens_that_fit(free_bytes: float, vocab_size: int) -> int:
    """Return for how many nodes a step can keep logits."""
    return int(free_bytes / (vocab_size * _BYTES_PER_LOGIT))


def limit_graph_tokens(free_bytes: float, widths: int, bytes_per_token: int) -> int:
    """Return how many nodes the largest graph of each of `widths` widths may have."""
    return min(int(free_bytes * _GRAPH_MEMORY_SHARE / (widths * bytes_per_token)), GRAPH_TOKENS_MAX)


def thin_out_graphs(batches: Sequence[int]) -> list[int]:
    """Drop the batch sizes that the next larger graph can serve with little padding."""
    kept: list[int] = []
    for batch in sorted(batches, reverse=True):
        if not kept or batch <= kept[-1] * (1 - _PADDING_SHARE):
            kept.append(batch)
    return kept[::-1]
