"""Fit SGLang's arguments to ngramd while SGLang resolves them, before the model is loaded.

A setting that would change the output is refused, or limited to chains or to trees of one size.
This has not run on a GPU.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Final

from sglang.srt.arg_groups import overrides
from sglang.srt.arg_groups.model_override_base import (
    attention_backends_of,
    model_config_of,
    resolving_view,
    use_mla_backend,
)
from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, mambaish_config
from sglang.srt.configs.model_config import is_minimax_sparse
from sglang.srt.environ import envs
from sglang.srt.runtime_context import attn_dp_enabled_of
from sglang.srt.utils.device import get_device_memory_capacity

from ngramd.integration.sglang.flags import RUNNING_REQUESTS_MAX, read_options
from ngramd.integration.sglang.gateway import check_hooks
from ngramd.integration.sglang.sizes import DEFAULT_NODES, count_tokens_that_fit
from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.log import logger

# These backends apply a tree's mask. Others may attend causally, so that a node sees its siblings.
_TREE_BACKENDS: Final = ("fa3", "fa4", "flashinfer", "intel_amx", "triton")
_MLA_TREE_BACKENDS: Final = ("fa3", "triton")
_BACKENDS_THAT_CANNOT_VERIFY: Final = ("hpc_ops", "torch_native")
# These take their number of nodes from the settings when they are built, and from nowhere else.
_RESIZABLE_BACKENDS: Final = (
    *_TREE_BACKENDS,
    "aiter",
    "dsa",
    "flashmla",
    "trtllm_mha",
    "trtllm_mla",
)
# Each of these keeps buffers, graphs or compiled code that are made for one number of nodes.
_FIXED_SIZE_FLAGS: Final = (
    "cuda_graph_persistence",
    "elastic_ep_backend",
    "enable_amd_monokernel",
    "enable_hisparse",
    "enable_linear_replayssm_spec",
    "enable_lora",
    "enable_nvidia_megakernel",
    "enable_paged_experts",
    "enable_pd_role_switch",
    "enable_torch_compile",
    "enable_two_batch_overlap",
    "enable_unified_memory",
    "forward_hooks",
    "lora_paths",
)

_STOCK_RUNNING_REQUESTS: Final = 48  # This is SGLang's default under its own speculation.


def resolve_speculation(server_args: Any, resolve_ngram: Callable[[Any], None]) -> None:
    """Run SGLang's step for NGRAM, with the shape of drafts and the batch size that are safe."""
    settings = resolving_view(server_args)
    if conflict := _find_conflict(server_args):
        raise ValueError(f"ngramd cannot run with {conflict}")
    options = read_options(can_verify_trees=True)
    if options.namespace_header:
        check_hooks()
    if options.draft.tree:
        if obstacle := _find_obstacle_to_trees(server_args):
            logger.warning("ngramd drafts chains and not trees, because %s", obstacle)
        else:  # The plug-in has declared a breadth of 1 so far.
            breadth = server_args.speculative_ngram_max_bfs_breadth
            _declare(server_args, speculative_ngram_max_bfs_breadth=breadth)
    is_governed = options.is_governed
    if is_governed and (obstacle := find_obstacle_to_widths(server_args)):
        logger.warning("ngramd verifies all nodes in every step, because %s", obstacle)
        is_governed = False
    is_unset = settings.speculative_num_draft_tokens is None
    if is_governed and is_unset and is_high_ceiling_cheap(server_args):
        _declare(server_args, speculative_num_draft_tokens=DEFAULT_NODES)
    is_limit_unset = settings.max_running_requests is None
    if is_limit_unset:  # SGLang's step would otherwise set 48, and say so.
        _declare(server_args, max_running_requests=RUNNING_REQUESTS_MAX)
    resolve_ngram(server_args)
    if not 2 <= (nodes := settings.speculative_num_draft_tokens) <= DRAFT_LEN_MAX + 1:
        allowed = f"from 2 to {DRAFT_LEN_MAX + 1}"
        raise ValueError(f"ngramd needs --speculative-num-draft-tokens {allowed}, not {nodes}")
    if is_limit_unset:
        _limit_running_requests(server_args, is_governed)


def find_obstacle_to_widths(server_args: Any) -> str | None:
    """Return why the number of nodes may not change from one step to the next."""
    settings, model = resolving_view(server_args), model_config_of(server_args)
    for flag in _FIXED_SIZE_FLAGS:
        if getattr(settings, flag):
            return f"--{flag.replace('_', '-')} needs steps of one size"
    for backend in sorted(_list_backends(settings)):
        if backend not in _RESIZABLE_BACKENDS:
            return f"the {backend} attention backend is not known to allow several sizes"
    obstacles = {
        "the model has an attention of its own": _has_own_attention(model),
        # Some kernels take a step's number of nodes for the pitch of the saved states.
        "the model has recurrent layers other than Gated DeltaNet": (
            mambaish_config(model) is not None and hybrid_gdn_config(model) is None
        ),
        "context parallelism splits the attention": max(settings.dcp_size, settings.attn_cp_size)
        > 1,
        "--moe-a2a-backend has buffers for steps of one size": settings.moe_a2a_backend != "none",
        "--kv-canary needs steps of one size": settings.kv_canary != "none",
        "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING measures steps of one size": (
            envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.get()
        ),
    }
    return find_present(obstacles)


def list_common_conflicts(server_args: Any) -> dict[str, Any]:
    """Map each setting that is refused with or without a draft head to whether it is present."""
    settings, model = resolving_view(server_args), model_config_of(server_args)
    prefill, decode = attention_backends_of(settings)
    verifier = decode if settings.speculative_attention_mode == "decode" else prefill
    thresholds = {
        settings.speculative_accept_threshold_single,
        settings.speculative_accept_threshold_acc,
    }
    inexact = "it would accept tokens that the model did not sample"
    return {
        f"the {verifier} attention backend: it cannot verify drafts": (
            verifier in _BACKENDS_THAT_CANNOT_VERIFY
        ),
        f"a --speculative-accept-threshold-* other than 1: {inexact}": thresholds != {1},
        f"SGLANG_SIMULATE_ACC_LEN: {inexact}": envs.SGLANG_SIMULATE_ACC_LEN.get() > 0,
        "--rl-on-policy-target: SGLang rounds the logprobs of verified drafts in another way": (
            settings.rl_on_policy_target is not None
        ),
        "a model that has n-gram embeddings: SGLang would not give them the accepted drafts": (
            model.use_ngram_embedding or model.use_engram
        ),
    }


def is_high_ceiling_cheap(server_args: Any) -> bool:
    """Return whether nodes that no step uses cost only some KV slots."""
    settings, model = resolving_view(server_args), model_config_of(server_args)
    backends = _MLA_TREE_BACKENDS if use_mla_backend(server_args) else _TREE_BACKENDS
    # The kernels of the other backends are made for a draft head's few tokens.
    return _list_backends(settings) <= set(backends) and mambaish_config(model) is None


def find_present(conditions: Mapping[str, Any]) -> str | None:
    """Return the first description whose condition holds."""
    return next((description for description, holds in conditions.items() if holds), None)


def _list_backends(settings: Any) -> set[str]:
    """Return the model's attention backends, and the one that a draft head was given."""
    return {*attention_backends_of(settings), settings.speculative_draft_attention_backend} - {None}


def _declare(server_args: Any, **fields: Any) -> None:
    overrides.declare_resolution(server_args, "ngramd", **fields)


def _find_conflict(server_args: Any) -> str | None:
    """Return a setting with which drafts cannot be verified exactly, and why."""
    settings = resolving_view(server_args)
    unsupported = "SGLang does not support that for drafts without a draft model"
    conflicts = {
        f"DP attention (--attn-dp-size): {unsupported}": attn_dp_enabled_of(settings),
        f"pipeline parallelism (--pp-size): {unsupported}": settings.pp_size > 1,
        f"--disaggregation-decode-enable-radix-cache: {unsupported}": (
            settings.disaggregation_mode == "decode"
            and settings.disaggregation_decode_enable_radix_cache
        ),
        **list_common_conflicts(server_args),
        "--speculative-use-rejection-sampling: it needs a draft model. Sampling is exact without": (
            settings.speculative_use_rejection_sampling
        ),
        "--enable-return-indexer-topk: SGLang's buffer for it has no room for drafts": (
            settings.enable_return_indexer_topk
        ),
        "--speculative-ngram-external-corpus-path. Leave it out: a daemon learns from the "
        "responses in a namespace, and `ngramd corpus import` loads another's": (
            settings.speculative_ngram_external_corpus_path is not None
        ),
    }
    return find_present(conflicts)


def _find_obstacle_to_trees(server_args: Any) -> str | None:
    """Return why only chains are safe. A chain needs nothing but causal attention."""
    settings, model = resolving_view(server_args), model_config_of(server_args)
    # The prefill and decode backends both count: one verifies, and both are set up for trees.
    backends = attention_backends_of(settings)
    is_mla = use_mla_backend(server_args)
    for backend in backends:
        if backend not in (_MLA_TREE_BACKENDS if is_mla else _TREE_BACKENDS):
            case = " for an MLA model" if is_mla else ""
            return f"the {backend} attention backend is not known to apply a tree's mask{case}"
    obstacles = {
        "--speculative-ngram-max-bfs-breadth is 1": (
            server_args.speculative_ngram_max_bfs_breadth == 1
        ),
        f"only flashinfer verifies trees with a page size of {settings.page_size}": (
            settings.page_size > 1 and {settings.attention_backend, *backends} != {"flashinfer"}
        ),
        "the model has recurrent layers": mambaish_config(model) is not None,
        # Triton's kernel, for one, measures the window from a node's index and not its depth.
        "the model has sliding-window or chunked attention": (
            model.is_hybrid_swa or model.sliding_window_size or model.attention_chunk_size
        ),
        "the model has an attention of its own": _has_own_attention(model),
        "--dcp-size splits the attention": settings.dcp_size > 1,
        # Experts are recorded by KV slot, and do not move with the accepted branch.
        "--enable-return-routed-experts records experts in a chain's order": (
            settings.enable_return_routed_experts
        ),
    }
    return find_present(obstacles)


def _has_own_attention(model: Any) -> bool:
    return bool(
        model.is_encoder_decoder
        or is_minimax_sparse(model.hf_config)
        or hasattr(model.hf_text_config, "wrap_attention_backend")
        or getattr(model.hf_text_config, "attn_temperature_len", 0) > 0
    )


def _limit_running_requests(server_args: Any, is_governed: bool) -> None:
    """Let SGLang size the batch as it does without speculation, up to what fits in memory."""
    settings = resolving_view(server_args)
    limit = _count_requests_that_fit(server_args)
    if mambaish_config(model_config_of(server_args)) is None:
        if is_governed or limit == RUNNING_REQUESTS_MAX:  # The governor bounds a step's nodes.
            _declare(server_args, max_running_requests=None)
            return
        # A cap would not do: SGLang's autotuner keeps logits for all requests, whatever the cap.
        limit = settings.max_running_requests_cap or limit
        reason = "a step keeps every node's logits"
    else:
        # SGLang needs a number here. It lowers it to fit, unless the state cache has a fixed size.
        if settings.disable_radix_cache or settings.max_mamba_cache_size is not None:
            limit = _STOCK_RUNNING_REQUESTS
        reason = "SGLang reserves a recurrent state for every node"
    _declare(server_args, max_running_requests=limit)
    _drop_graphs_above(server_args, limit)
    logger.warning(
        "ngramd runs at most %d requests at once, since %s. For more, lower "
        "--speculative-num-draft-tokens or set --max-running-requests",
        limit,
        reason,
    )


def _count_requests_that_fit(server_args: Any) -> int:
    """Return how many requests' logits fit in the GPU beside the weights and the KV cache."""
    settings = resolving_view(server_args)
    # With post-capture sizing, SGLang admits only batches whose memory it has measured.
    if settings.device == "cpu" or overrides.post_capture_kv_sizing_planned(server_args):
        return RUNNING_REQUESTS_MAX
    if (memory_mib := get_device_memory_capacity(settings.device)) is None:
        return RUNNING_REQUESTS_MAX
    spare_bytes = memory_mib * (1 - settings.mem_fraction_static) * 2**20
    tokens = count_tokens_that_fit(spare_bytes, model_config_of(server_args).vocab_size)
    fitting: int = tokens // settings.speculative_num_draft_tokens
    return min(max(fitting, _STOCK_RUNNING_REQUESTS), RUNNING_REQUESTS_MAX)


def _drop_graphs_above(server_args: Any, batch_max: int) -> None:
    """Capture no CUDA graph for a batch that never runs, since its logits are preallocated."""
    graphs = copy.deepcopy(resolving_view(server_args).cuda_graph_config)
    if graphs.decode.bs and max(graphs.decode.bs) > batch_max:
        graphs.decode.bs = [*(size for size in graphs.decode.bs if size < batch_max), batch_max]
        graphs.decode.max_bs = batch_max
        _declare(server_args, cuda_graph_config=graphs)
