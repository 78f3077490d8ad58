"""Stop the start of an engine that ngramd cannot work in, and name the cause."""

import functools
import json
from collections.abc import Mapping
from typing import Any, Final

from ngramd.integration.vllm.engine import is_recurrent
from ngramd.integration.vllm.generations import METHOD, UnsupportedVllmError
from ngramd.integration.vllm.heads import wants_hybrid

# The keys are vLLM's `device_type`. Each platform has a model runner of its own, which picks a
# drafter from a fixed list: it fails on ours, or runs vLLM's `ngram` instead.
_CLOSED_PLATFORMS: Final = {"npu": "Ascend", "tpu": "TPU", "hpu": "Gaudi"}
HEADS: Final = ("mtp", "eagle", "eagle3", "draft_model", "dflash")
V1_HYBRID_FAULT: Final = (
    "ngramd can draft beside a head only on the V2 model runner. Upgrade to vLLM 0.34 or later, "
    "or run the head alone."
)
# The keys are fields of the speculative config, with the values that are refused.
_HEAD_FAULTS: Final = {
    ("draft_sample_method", "probabilistic"): "a token of ours would bias the output",
    ("enable_adaptive_verification", True): "the governor sets the lengths",
    ("prefill_context_kv_only", True): "this engine verifies no drafts",
    ("prefill_skip_draft_verification", True): "this engine verifies no drafts",
}


def check_head_settings(settings: Mapping[str, Any]) -> None:
    """Refuse a speculative config, as JSON or as vLLM has set it up, that no hybrid can have."""
    method = settings.get("method")
    if method is not None and method not in HEADS and not str(method).endswith("_mtp"):
        raise UnsupportedVllmError(
            f"ngramd cannot draft beside the speculative method {method!r}, only beside "
            f"{', '.join(HEADS)}"
        )
    for (field, value), reason in _HEAD_FAULTS.items():
        if settings.get(field) == value:
            raise UnsupportedVllmError(
                f"ngramd cannot draft beside a head with {field} {json.dumps(value)}, since "
                f"{reason}. Leave that out, or run the head alone."
            )


def check_head(spec: Any) -> None:
    if spec is None:
        raise UnsupportedVllmError(
            "ngramd's hybrid needs a draft head, and this engine has no speculative config. "
            "`ngramd vllm-config` prints the flags for ngramd alone."
        )
    check_head_settings(vars(spec) | {"method": spec.custom_method or spec.method})
    if spec.use_multi_module_mtp():
        raise UnsupportedVllmError(
            "ngramd cannot draft beside an MTP head that runs several modules, whose cache would "
            "go stale where our tokens are accepted. Give it num_speculative_tokens 1, or run it "
            "alone."
        )


def check_platform() -> None:
    from vllm.platforms import current_platform

    if name := _CLOSED_PLATFORMS.get(current_platform.device_type):
        raise UnsupportedVllmError(
            f"ngramd cannot draft on {name}: vLLM's plug-in for it has a model runner of its own, "
            "which never calls an outside drafter. Use one of that plug-in's speculative methods."
        )


def check_v2_scheduler(scheduler_config: Any) -> None:
    """Refuse a scheduler that the governor cannot join, since it would verify all k positions."""
    from vllm.v1.core.sched.scheduler import Scheduler

    own = scheduler_config.get_scheduler_cls()
    if isinstance(own, type) and not issubclass(own, Scheduler):
        raise UnsupportedVllmError(
            f"ngramd's governor needs a --scheduler-cls that derives from vLLM's Scheduler, and "
            f"{own.__name__} does not. To run without the governor, set min_confidence to 0 and "
            "num_speculative_tokens to 8 or less."
        )


def check_v1_stages(parallel_config: Any) -> None:
    if getattr(parallel_config, "pipeline_parallel_size", 1) > 1:
        raise UnsupportedVllmError(
            "ngramd cannot draft with pipeline parallelism on the V1 model runner, which crashes "
            "there under any speculation (vLLM issue 30436). Upgrade to vLLM 0.34 or later, or "
            "use tensor parallelism alone."
        )


def check_v1_model(model_config: Any) -> None:
    """Refuse recurrent layers. Padding drafts would not help, as the scheduler can drop one."""
    if is_recurrent(model_config):
        raise UnsupportedVllmError(
            "this model has recurrent layers, whose state the V1 model runner corrupts in a step "
            "with no draft (vLLM issue 39273), so ngramd will not draft for it. Upgrade to vLLM "
            "0.34 or later, or serve it without speculation."
        )


def check_v1_configs() -> None:
    """Make vLLM run these checks when it reads a speculative config that names our V1 proposer.

    The proposer is built too late to check, or never, so a less helpful error would come first.
    """
    from vllm.config import SpeculativeConfig, VllmConfig

    post_init, engine_post_init = SpeculativeConfig.__post_init__, VllmConfig.__post_init__

    @functools.wraps(engine_post_init)
    def refuse_hybrid(config: Any) -> Any:
        if wants_hybrid(config):
            raise UnsupportedVllmError(V1_HYBRID_FAULT)
        return engine_post_init(config)

    @functools.wraps(post_init)
    def check_first(config: Any) -> Any:
        if str(config.model).startswith(f"{METHOD}.integration."):
            check_platform()
            check_v1_stages(config.target_parallel_config)
        return post_init(config)

    SpeculativeConfig.__post_init__, VllmConfig.__post_init__ = check_first, refuse_hybrid
