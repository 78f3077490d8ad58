"""Make a hybrid of an engine that has a draft head, if its `additional_config` asks for one.

vLLM sets up the user's speculative config as always. Its `num_speculative_tokens` then becomes the
ceiling for both drafters, and the head's own length is kept beside it.
"""

import functools
from collections.abc import Mapping
from typing import Any, Final

from ngramd.integration.core.engine import CEILING, HYBRID
from ngramd.integration.vllm.generations import METHOD, UnsupportedVllmError
from ngramd.shm.limits import ENGINE_K

_HEAD_LEN: Final = "ngramd_head_len"
_SPECULATOR: Final = "ngramd.integration.vllm.hybrid_speculator.HybridSpeculator"


def read_head_len(speculative_config: Any) -> int:
    """Return how many tokens the head of a hybrid drafts at most, or 0 for any other engine."""
    return int(getattr(speculative_config, _HEAD_LEN, 0))


def wants_hybrid(vllm_config: Any) -> bool:
    extras = vllm_config.additional_config
    options = extras.get(METHOD) if isinstance(extras, Mapping) else None
    return isinstance(options, Mapping) and options.get(HYBRID) not in (None, False)


def join_heads() -> None:
    """Hook into vLLM's configs. The hooks do nothing in an engine that is no hybrid."""
    from vllm.config import SpeculativeConfig, VllmConfig

    post_init, find_config = VllmConfig.__post_init__, SpeculativeConfig.speculator_config.fget

    @functools.wraps(post_init)
    def join_first(config: Any) -> Any:
        if wants_hybrid(config):
            _join_head(config)
        return post_init(config)

    @functools.wraps(find_config)
    def find_hybrid_config(spec: Any) -> Any:
        own = find_config(spec)
        head_config: Any = type(own)
        return _derive_config(head_config)(spec) if read_head_len(spec) else own

    VllmConfig.__post_init__ = join_first
    SpeculativeConfig.speculator_config = property(find_hybrid_config)


def _join_head(config: Any) -> None:
    # These load numpy.
    from ngramd.integration.vllm import refusals
    from ngramd.integration.vllm.engine import logger
    from ngramd.integration.vllm.options import parse_hybrid_options

    spec, extras = config.speculative_config, dict(config.additional_config)
    options, ceiling = parse_hybrid_options(extras.pop(METHOD))
    refusals.check_platform()
    refusals.check_head(spec)
    head_len = spec.num_speculative_tokens
    if ceiling is not None and ceiling < head_len:
        raise ValueError(f"ngramd's {CEILING} is {ceiling}, which is under the head's {head_len}")
    if reason := _find_fixed_length(spec):
        if ceiling not in (None, head_len):
            raise UnsupportedVllmError(f"ngramd cannot draft past this head, since {reason}")
    elif ceiling is None:
        reason = _find_costly_length(config)
    if reason:
        logger.info("ngramd drafts only within the head's %d tokens, since %s", head_len, reason)
        ceiling = head_len
    if table := spec.num_speculative_tokens_per_batch_size:  # vLLM would cap it at the ceiling.
        table = [(first, last, min(k, head_len)) for first, last, k in table]
        spec.num_speculative_tokens_per_batch_size = table
    setattr(spec, _HEAD_LEN, head_len)
    spec.num_speculative_tokens = ceiling or max(ENGINE_K, head_len)
    spec.speculator_options = options
    config.additional_config = extras  # vLLM builds further configs from this one.


def _find_fixed_length(spec: Any) -> str | None:
    """Return why the engine's k must be the head's, if it must."""
    if spec.parallel_drafting or spec.speculator_config.parallel_drafting:
        return "its block has a fixed size"
    if spec.method == "mtp" and spec.num_mtp_modules() > 1:
        return "more positions would make vLLM run more of its modules"
    return None


def _find_costly_length(config: Any) -> str | None:
    """Return why a higher ceiling would slow the engine even while unused, if it would."""
    from ngramd.integration.vllm.engine import is_in_lockstep, is_recurrent

    if is_recurrent(config.model_config):
        return "each position reserves a recurrent state"
    if is_in_lockstep(config.parallel_config, config.model_config):
        return "idle replicas compute every position"
    return None


@functools.cache
def _derive_config(head_config: Any) -> Any:
    """Return a subclass of the head's `SpeculatorConfig`, so that vLLM treats it as that head."""

    class HybridConfig(head_config):  # type: ignore[misc]
        head_class = head_config.speculator_class
        speculator_class = _SPECULATOR
        supports_watermarking = False

        def pcp_unsupported_reason(self, _parallel_config: Any) -> str:
            return "ngramd does not support prefill context parallelism."

        @property
        def num_lookahead_tokens(self) -> int:
            """Only the head needs KV slots past the verified tokens."""
            ours = self.num_speculative_tokens - read_head_len(self.spec_config)
            return int(super().num_lookahead_tokens - ours)

    return HybridConfig
