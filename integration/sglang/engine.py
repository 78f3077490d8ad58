"""Describe the running SGLang engine to ngramd's core."""

import os
from typing import Any, Final

from sglang.srt.runtime_context import get_parallel, get_schedule, get_serving

from ngramd.integration.core.engine import Engine, Model
from ngramd.integration.sglang.flags import RUNNING_REQUESTS_MAX
from ngramd.shm.client.governor.verifier import Verifier
from ngramd.shm.log import logger

_FRONTEND_PROCESSES: Final = 2  # The tokenizer and the detokenizer.


def describe_engine(target: Any, verifier: Verifier) -> Engine:
    """Return the description of an engine whose model runs in the worker `target`."""
    config, parallel, serving = target.model_config, get_parallel(), get_serving()
    model = Model(
        config.vocab_size,
        config.context_len,
        config.hf_config,
        serving.tokenizer_path,
        lambda: target.tokenizer,
    )
    replicas, schedule = parallel.dp_size, get_schedule()
    batch_max = schedule.max_running_requests or schedule.max_running_requests_cap
    has_peers = replicas > 1 or parallel.attn_dp_enabled
    return Engine(
        logger,
        model,
        verifier,
        max_model_len=config.context_len,
        batch_max=(batch_max or RUNNING_REQUESTS_MAX) * replicas,
        cpus=replicas * max(parallel.tp_size // parallel.nnodes, 1) + _FRONTEND_PROCESSES,
        server=f"sglang {os.getppid()} {serving.port}" if has_peers else None,
        name=str(serving.served_model_name or "sglang"),
    )
