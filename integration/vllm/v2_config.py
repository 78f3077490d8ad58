"""The configuration of `method="ngramd"`. Every process of an engine imports it."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig

from ngramd.integration.vllm.options import read_v2_options
from ngramd.integration.vllm.refusals import check_platform


class NgramdConfig(NgramSpeculatorConfig):  # type: ignore[misc]
    """vLLM treats it as it does its own `ngram`."""

    speculator_class = "ngramd.integration.vllm.v2_speculator.NgramdSpeculator"
    supported_options = frozenset({"speculator_options"})
    prefer_dense_token_history = False  # Only new tokens are read, so spare the GPU's memory.
    adaptive_verification_uses_draft_logits = False

    @classmethod
    def configure(cls, spec: Any) -> None:
        """Bad options stop the start here, before any model is loaded."""
        check_platform()
        read_v2_options(spec)
        bounds = spec.prompt_lookup_min, spec.prompt_lookup_max
        super().configure(spec)
        # It has filled them in, and they would then select the n-gram drafter.
        spec.prompt_lookup_min, spec.prompt_lookup_max = bounds
