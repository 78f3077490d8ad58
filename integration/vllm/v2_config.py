"""Configure `method="ngramd"` for vLLM's V2 runner. Every process of an engine imports this."""

from typing import Any, Final

from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig

from ngramd.integration.vllm.engine import is_in_lockstep, is_recurrent, logger
from ngramd.integration.vllm.options import read_v2_options
from ngramd.integration.vllm.refusals import check_platform

_COSTLY_K_MAX: Final = 8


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
        if read_v2_options(spec).is_governed:
            _let_k_vary(spec)
        bounds = spec.prompt_lookup_min, spec.prompt_lookup_max
        super().configure(spec)
        # The base class has filled in default bounds, which would select the n-gram drafter.
        spec.prompt_lookup_min, spec.prompt_lookup_max = bounds


def _let_k_vary(spec: Any) -> None:
    """Tell vLLM that steps differ in k, and lower a ceiling that is costly even when unused."""
    model = spec.target_model_config
    is_lockstep = is_in_lockstep(spec.target_parallel_config, model)
    if spec.num_speculative_tokens > _COSTLY_K_MAX and (is_recurrent(model) or is_lockstep):
        cost = "is computed by idle replicas" if is_lockstep else "reserves a recurrent state"
        logger.info("ngramd drafts at most %d tokens, since each position %s", _COSTLY_K_MAX, cost)
        spec.num_speculative_tokens = _COSTLY_K_MAX
    if spec.num_speculative_tokens_per_batch_size is None and not is_lockstep:  # It would warn.
        spec.num_speculative_tokens_per_batch_size = [(1, 1, spec.num_speculative_tokens)]
