"""Configure `method="ngramd"` for vLLM's V2 runner. Every process of an engine imports this."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig

from ngramd.integration.vllm.options import read_v2_options
from ngramd.integration.vllm.refusals import check_platform


class NgramdConfig(NgramSpeculatorConfig):  # type: ignore[misc]
    """Subclass the config of vLLM's own `ngram`, so that vLLM treats ngramd in the same way."""

    speculator_class = "ngramd.integration.vllm.v2_speculator.NgramdSpeculator"
    supported_options = frozenset({"speculator_options"})
    prefer_dense_token_history = False  # Only new tokens are read, so spare the GPU's memory.
    adaptive_verification_uses_draft_logits = False

    @classmethod
    def configure(cls, spec: Any) -> None:
        """Check the options, so that bad ones stop the engine before it loads a model."""
        check_platform()
        read_v2_options(spec)
        bounds = spec.prompt_lookup_min, spec.prompt_lookup_max
        super().configure(spec)
        # The base class has filled in default bounds, which would select the n-gram drafter.
        spec.prompt_lookup_min, spec.prompt_lookup_max = bounds
