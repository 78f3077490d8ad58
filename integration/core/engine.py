"""An adapter describes its engine and each request to the core with these types."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, NamedTuple

from ngramd.shm.client.governor.verifier import Verifier

VOUCHED_KEY: Final = "ngramd_vouched_namespace"  # The trusted header travels in this extra.
HYBRID: Final = "hybrid"  # This and the next are a hybrid's own keys among an adapter's options.
CEILING: Final = "num_speculative_tokens"


class Model(NamedTuple):
    vocab_size: int
    context_len: int
    hf_config: Any
    tokenizer_name: str
    load_tokenizer: Callable[[], Any]  # It returns None if the engine runs without one.


class Engine(NamedTuple):
    logger: logging.Logger
    model: Model
    verifier: Verifier
    max_model_len: int | None  # Drafts stop at this length. None if the engine cuts them itself.
    # These two are totals over all the data-parallel replicas on this host.
    batch_max: int
    cpus: int
    server: str | None  # "vllm" or "sglang", a space, and an id that only those replicas share.
    name: str  # The served model's name, which labels the daemon's metrics.


class Sampling(NamedTuple):
    extras: Mapping[Any, Any]  # vLLM's `extra_args`, or SGLang's `custom_params`.
    end_tokens: Iterable[int | None]
    max_tokens: int | None
    cache_salt: str | None = None  # A secret: never log it, or put it in a name or an error.
    salt_fault: str | None = None  # Why the salt is unknown, if it is. Nothing is shared then.
    # The value of `namespace_header`. It is "" if unusable, and None if the server never looked.
    vouched_namespace: str | None = None
