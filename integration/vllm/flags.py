"""Build the engine arguments that select ngramd in either of vLLM's model runners."""

from typing import Any, Final

from ngramd.integration.core.engine import CEILING, HYBRID
from ngramd.integration.vllm.generations import METHOD, V1_CLASS, Generation, UnsupportedVllmError
from ngramd.integration.vllm.options import parse_hybrid_options, parse_options
from ngramd.integration.vllm.refusals import V1_HYBRID_FAULT

MIDDLEWARE: Final = "ngramd.integration.PredictionMiddleware"
NAMESPACE_MIDDLEWARE: Final = "ngramd.integration.NamespaceMiddleware"


def engine_arguments(generation: Generation, k: int, options: dict[str, Any]) -> dict[str, Any]:
    """Return keyword arguments for `vllm.LLM`. With dashes, they are the flags of `vllm serve`."""
    parse_options(options, k, generation)
    if generation is Generation.V2:
        own = {"speculator_options": options} if options else {}
        return {"speculative_config": {"method": METHOD, "num_speculative_tokens": k, **own}}
    speculative = {"method": "custom_class", "model": V1_CLASS, "num_speculative_tokens": k}
    own = {"additional_config": {METHOD: options}} if options else {}
    return {"speculative_config": speculative, **own}


def hybrid_arguments(
    generation: Generation, head: dict[str, Any], k: int | None, options: dict[str, Any]
) -> dict[str, Any]:
    """Return the same for a hybrid. `head` is the user's speculative config, and stays as it is."""
    if generation is Generation.V1:
        raise UnsupportedVllmError(V1_HYBRID_FAULT)
    own = {HYBRID: True, **({} if k is None else {CEILING: k}), **options}
    parse_hybrid_options(own)
    if isinstance(head_len := head.get(CEILING), int) and k is not None and k < head_len:
        raise ValueError(f"k is {k}, which is under the head's {head_len}")
    return {"speculative_config": head, "additional_config": {METHOD: own}}
