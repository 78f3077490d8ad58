"""Build the engine arguments that select ngramd in either of vLLM's model runners."""

from typing import Any, Final

from ngramd.integration.vllm.generations import METHOD, V1_CLASS, Generation
from ngramd.integration.vllm.options import parse_options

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
