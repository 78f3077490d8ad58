"""Have vLLM capture full CUDA graphs for several draft widths, and find out which it did capture.

vLLM would capture decode graphs only for k + 1 tokens per request. A step of any other width, one
with no drafts included, would run piecewise or eagerly. This has not run on a GPU.
"""

import functools
from collections.abc import Mapping
from typing import Any, Final

from ngramd.integration.vllm.engine import is_recurrent
from ngramd.integration.vllm.generations import METHOD
from ngramd.integration.vllm.heads import read_head_len
from ngramd.integration.vllm.refusals import check_v2_scheduler
from ngramd.shm.client.governor.verifier import choose_widths

# Without speculation, vLLM captures decode graphs of up to so many tokens.
_GRAPH_TOKENS_MAX: Final = 512
_BLACKWELL_GRAPH_TOKENS_MAX: Final = 1024
_SIZE_SETTINGS: Final = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_requests",
    "max_decode_cudagraph_capture_tokens",
)


def has_own_positions(vllm_config: Any) -> bool:
    """Return whether this is the `VllmConfig` of a V2 engine in which ngramd sets the lengths."""
    speculative: Any = getattr(vllm_config, "speculative_config", None)
    if head_len := read_head_len(speculative):
        return bool(speculative.num_speculative_tokens > head_len)
    return getattr(speculative, "custom_method", None) == METHOD


def capture_widths() -> None:
    """Hook into `VllmConfig`. The hooks do nothing in an engine that has no governor."""
    from vllm.config import VllmConfig

    post_init, find_query_lens = (
        VllmConfig.__post_init__,
        VllmConfig.get_decode_cudagraph_query_lens,
    )

    @functools.wraps(post_init)
    def limit_graphs_first(config: Any) -> Any:
        if _is_governed(config) and config.scheduler_config.scheduler_cls:
            check_v2_scheduler(config.scheduler_config)
        if _wants_widths(config):
            _limit_graphs(config)
        return post_init(config)

    @functools.wraps(find_query_lens)
    def find_more_query_lens(config: Any, decode_query_len: int) -> dict[int, int]:
        batches: dict[int, int] = find_query_lens(config, decode_query_len)
        if not _wants_widths(config):
            return batches
        return _add_widths(config, batches, decode_query_len - config.num_speculative_tokens)

    VllmConfig.__post_init__ = limit_graphs_first
    VllmConfig.get_decode_cudagraph_query_lens = find_more_query_lens


def find_graph_batches(
    compilation_config: Any, cudagraph_mode: Any, query_lens: Mapping[int, int]
) -> dict[int, int]:
    """Return `Verifier.widths`, given each decode query length's largest batch."""
    if not cudagraph_mode.separate_routine():  # Every step then runs alike.
        return {}
    tokens_max = min(  # V1's releases have only the first of these.
        getattr(compilation_config, name, None) or compilation_config.max_cudagraph_capture_size
        for name in ("max_cudagraph_capture_size", "max_decode_cudagraph_capture_tokens")
    )
    batch_max = getattr(compilation_config, "max_decode_cudagraph_capture_requests", None)
    return {
        query_len - 1: min(batch, batch_max or batch, tokens_max // query_len)
        for query_len, batch in query_lens.items()
    }


def _add_widths(config: Any, batches: dict[int, int], own_tokens: int) -> dict[int, int]:
    """Add our query lengths to vLLM's. A query has `own_tokens` besides its draft."""
    spec = config.speculative_config
    head_len, widest = read_head_len(spec), max(batches) - own_tokens
    if head_len and spec.num_speculative_tokens_per_batch_size:  # The table is for the head.
        drafting = [batch for query_len, batch in batches.items() if query_len > own_tokens]
        widths = choose_widths(spec.num_speculative_tokens, widest) if drafting else []
        return {width + own_tokens: max(drafting) for width in widths} | batches
    # The user's table of k by batch size stays the ceiling.
    query_lens = {width + own_tokens for width in choose_widths(widest, head_len)} | set(batches)
    return {one: max(batches[wider] for wider in batches if wider >= one) for one in query_lens}


def _is_governed(config: Any) -> bool:
    if not has_own_positions(config):
        return False
    from ngramd.integration.vllm.options import read_v2_options  # It loads numpy.

    return read_v2_options(config.speculative_config).is_governed


def _wants_widths(config: Any) -> bool:
    """Adaptive verification has graphs for any lengths, and Mamba's layers capture only at k."""
    if not _is_governed(config) or config.speculative_config.enable_adaptive_verification:
        return False
    return not is_recurrent(config.model_config)


def _limit_graphs(config: Any) -> None:
    """Use one grid of batch sizes. By default each width would be captured at every other's too."""
    from vllm.platforms import current_platform

    compilation = config.compilation_config
    if all(getattr(compilation, name, None) is None for name in _SIZE_SETTINGS):
        is_blackwell = current_platform.is_device_capability_family(100)
        tokens_max = _BLACKWELL_GRAPH_TOKENS_MAX if is_blackwell else _GRAPH_TOKENS_MAX
        compilation.max_decode_cudagraph_capture_tokens = tokens_max
        requests_max = min(config.scheduler_config.max_num_seqs, tokens_max)
        compilation.max_decode_cudagraph_capture_requests = requests_max
