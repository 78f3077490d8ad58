"""Describe a vLLM engine and its requests to the core."""

import functools
import re
from typing import Any, Final

from ngramd.integration.core.engine import VOUCHED_KEY, Engine, Model, Sampling
from ngramd.integration.vllm.salts import read_salt
from ngramd.shm.client.governor.verifier import Verifier
from ngramd.shm.log import rate_limited_logger

logger: Final = rate_limited_logger("vllm.ngramd")  # It inherits vLLM's handler and level.
_REPLICA_SUFFIX: Final = re.compile(r"_dp\d+$")


def describe_engine(vllm_config: Any, max_model_len: int | None, verifier: Verifier) -> Engine:
    model_config, parallel = vllm_config.model_config, vllm_config.parallel_config
    model = Model(
        model_config.get_vocab_size(),
        model_config.max_model_len,
        model_config.hf_config,
        model_config.tokenizer,
        functools.partial(_load_tokenizer, model_config),
    )
    ranks = parallel.local_world_size
    # A dense model's replica is told that it is alone, but vLLM starts an API server per replica.
    replicas = max(parallel.data_parallel_size_local, getattr(parallel, "_api_process_count", 1))
    # The API server needs a CPU too. So does the scheduler, unless it runs in a lone rank.
    cpus = replicas * (ranks + (1 if ranks == 1 else 2))
    batch_max = replicas * vllm_config.scheduler_config.max_num_seqs
    instance = vllm_config.instance_id
    server = f"vllm {_REPLICA_SUFFIX.sub('', instance)}" if instance else None
    name = str(model_config.served_model_name or "vllm")
    return Engine(logger, model, verifier, max_model_len, batch_max, cpus, server, name)


def is_recurrent(model_config: Any) -> bool:
    return bool(model_config.is_hybrid or model_config.is_attention_free)


def is_in_lockstep(parallel_config: Any, model_config: Any) -> bool:
    """Return whether data-parallel replicas step together, as those of an MoE model must."""
    return bool(parallel_config.data_parallel_size > 1 and model_config.is_moe)


def describe_sampling(request: Any) -> Sampling | None:
    """Describe a V1 runner's state for a request, or the scheduler's `NewRequestData`."""
    if (params := request.sampling_params) is None:
        return None
    # vLLM clears `eos_token_id` under `ignore_eos`.
    end_tokens = (params.eos_token_id, *(params.stop_token_ids or ()))
    extras = params.extra_args or {}
    salt, salt_fault = read_salt(request)
    return Sampling(extras, end_tokens, params.max_tokens, salt, salt_fault, _read_vouched(extras))


def _read_vouched(extras: Any) -> str | None:
    """Return the middleware's value, which is bytes. Anything else came from a caller's JSON."""
    vouched = extras.get(VOUCHED_KEY) if isinstance(extras, dict) else None
    return vouched.decode(errors="surrogateescape") if isinstance(vouched, bytes) else None


def _load_tokenizer(model_config: Any) -> Any:
    if model_config.skip_tokenizer_init:
        return None
    from vllm.tokenizers import cached_tokenizer_from_config

    return cached_tokenizer_from_config(model_config)
