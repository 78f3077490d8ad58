"""Check the settings of an engine with a draft head, and choose its ceiling, before it loads.

The user's flags keep their values. This has not run on a GPU.
"""

from collections.abc import Callable
from typing import Any, Final

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.environ import envs
from sglang.srt.layers.attention.qsa.config import parse_qsa_profile
from sglang.srt.runtime_context import attn_dp_enabled_of
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from ngramd.integration.core.engine import CEILING, HYBRID
from ngramd.integration.sglang import settings as common
from ngramd.integration.sglang.flags import read_hybrid_options
from ngramd.integration.sglang.gateway import check_hooks
from ngramd.integration.sglang.sizes import ACTIVATION_TOKENS_MIN, DEFAULT_NODES, STOCK_NODES
from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.log import logger

_HEADS: Final = ("EAGLE", "EAGLE3", "NEXTN")


def resolve_hybrid(server_args: Any, resolve_head: Callable[[Any], None]) -> None:
    """Run SGLang's step for the head, and then make SGLang reserve room for the ceiling."""
    options, ceiling = read_hybrid_options()
    if options.namespace_header:
        check_hooks()
    _check_algorithm(server_args.speculative_algorithm)
    resolve_head(server_args)
    settings = resolving_view(server_args)
    _check_algorithm(settings.speculative_algorithm)  # Some heads turn NEXTN into another.
    if conflict := _find_conflict(server_args):
        raise ValueError(f"ngramd cannot draft beside a head with {conflict}")
    head_len = settings.speculative_num_steps
    if ceiling is not None and ceiling < head_len:
        raise ValueError(f"ngramd's {CEILING} is {ceiling}, which is under the head's {head_len}")
    if reason := _find_fixed_length(server_args, ceiling):
        if ceiling not in (None, head_len):
            raise ValueError(f"ngramd cannot draft past this head, since {reason}")
    elif ceiling is None:
        reason = _find_costly_length(server_args)
    if reason:
        logger.info("ngramd drafts only within the head's %d tokens, since %s", head_len, reason)
    elif settings.disaggregation_mode != "prefill":
        nodes = DEFAULT_NODES if common.is_high_ceiling_cheap(server_args) else STOCK_NODES
        # SGLang sizes its pools and each request's KV slots by this memo, and hands it to every
        # process. It is how its own adaptive steps get room to grow.
        server_args._max_speculative_num_draft_tokens = max(ceiling or nodes - 1, head_len) + 1


def _check_algorithm(algorithm: str | None) -> None:
    if (algorithm or "").upper() not in _HEADS:
        raise ValueError(
            f"ngramd's option {HYBRID} needs --speculative-algorithm {' or '.join(_HEADS)}, and "
            f"this engine has {algorithm or 'none'}"
        )


def _find_conflict(server_args: Any) -> str | None:
    """Return a setting with which merged drafts cannot be verified exactly, and why."""
    settings = resolving_view(server_args)
    algorithm = SpeculativeAlgorithm.from_string(settings.speculative_algorithm)
    needs_draft_probabilities = "it needs the draft's probabilities, which ngramd's tokens lack"
    has_own_worker = "SGLang runs it in a worker of its own"
    conflicts = {
        f"a top-k of {settings.speculative_eagle_topk}: the merge is for chains. Give "
        "--speculative-eagle-topk 1 and --speculative-num-steps": (
            settings.speculative_eagle_topk != 1
        ),
        f"--speculative-num-steps {settings.speculative_num_steps}: it must be from 1 to "
        f"{DRAFT_LEN_MAX}": not (
            settings.speculative_adaptive or 1 <= settings.speculative_num_steps <= DRAFT_LEN_MAX
        ),
        f"--speculative-use-block-verification: {needs_draft_probabilities}": (
            settings.speculative_use_block_verification
        ),
        "--speculative-use-rejection-sampling, which SGLang turns on for EAGLE and NEXTN on ROCm: "
        f"{needs_draft_probabilities}": settings.speculative_use_rejection_sampling,
        f"--enable-multi-layer-eagle: {has_own_worker}": settings.enable_multi_layer_eagle,
        f"this platform: {has_own_worker}": algorithm.get_platform_worker_cls() is not None,
        "pipeline parallelism (--pp-size): its stages pass on the head's drafts a step early": (
            settings.pp_size > 1
        ),
        "both DP attention and context parallelism: a replica's ranks are in several groups": (
            attn_dp_enabled_of(settings) and settings.attn_cp_size > 1
        ),
        **common.list_common_conflicts(server_args),
    }
    return common.find_present(conflicts)


def _find_fixed_length(server_args: Any, ceiling: int | None) -> str | None:
    """Return why a step may verify no more than the head drafts, if it may not."""
    settings, model = resolving_view(server_args), model_config_of(server_args)
    obstacles = {
        "the replicas of DP attention step together": attn_dp_enabled_of(settings),
        "--speculative-adaptive sets the size of a step": settings.speculative_adaptive,
        "the head shares the model's sparse indices": parse_qsa_profile(model.hf_config),
        "--enable-return-indexer-topk has no room for more": settings.enable_return_indexer_topk,
        "--enable-return-routed-experts has room only for a prefill chunk": (
            settings.enable_return_routed_experts
            and 0 < settings.chunked_prefill_size < ACTIVATION_TOKENS_MIN
        ),
        "a step must be shorter than --mamba-track-interval": (
            mambaish_config(model) is not None and (ceiling or 0) >= settings.mamba_track_interval
        ),
        "SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION is not known to allow several sizes": (
            envs.SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION.get()
        ),
    }
    return common.find_present(obstacles) or common.find_obstacle_to_widths(server_args)


def _find_costly_length(server_args: Any) -> str | None:
    """Return why a higher ceiling would slow the engine even while unused, if it would."""
    model = model_config_of(server_args)
    costs = {
        "each position reserves a recurrent state": mambaish_config(model) is not None,
        "the pool for sliding windows is sized for the head's steps": model.is_hybrid_swa,
    }
    return common.find_present(costs)
