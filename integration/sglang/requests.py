"""Read what ngramd needs from SGLang's `Req` objects. This imports nothing of SGLang."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ngramd.integration.core.engine import VOUCHED_KEY, Sampling


def read_history(request: Any, length: int) -> NDArray[np.int64]:
    """Return the history without multimodal padding, whose ids are cache keys and not tokens."""
    parts = request.origin_input_ids_unpadded, request.output_ids
    return np.concatenate([np.array(part, np.int64) for part in parts])[:length]


def describe_sampling(request: Any) -> Sampling:
    params, tokenizer = request.sampling_params, request.tokenizer
    end_tokens = {
        *(params.stop_token_ids or ()),
        *(request.eos_token_ids or ()),
        *(getattr(tokenizer, "additional_stop_token_ids", None) or ()),
        getattr(tokenizer, "eos_token_id", None),
    }
    extras = params.custom_params or {}
    ends = () if params.ignore_eos else end_tokens
    salt, vouched = _read_salt(request), extras.get(VOUCHED_KEY)
    return Sampling(extras, ends, params.max_new_tokens, salt, vouched_namespace=vouched)


def _read_salt(request: Any) -> str | None:
    """Return what the caller gave to keep its prefix cache apart: `cache_salt` and `extra_key`."""
    salt: str | None = request._user_cache_salt  # SGLang mixes media digests into `cache_salt`.
    extra_key = (request.extra_key or "").removesuffix(request.lora_id or "")
    return json.dumps({"cache_salt": salt, "extra_key": extra_key}) if extra_key else salt
