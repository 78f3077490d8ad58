"""What the core must know of an engine, and of each of its requests."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple


class Model(NamedTuple):
    vocab_size: int
    context_len: int
    hf_config: Any
    tokenizer_name: str
    load_tokenizer: Callable[[], Any]  # It gives None if the engine runs without one.


class Engine(NamedTuple):
    logger: logging.Logger
    model: Model
    can_trim: bool  # It verifies no more of a draft than it is given.
    max_model_len: int | None  # For drafts. None if it cuts them itself.
    # Of all its data-parallel replicas on this host.
    batch_max: int
    cpus: int
    server: str | None  # The engine's name, a space, and what only those replicas have in common.
    name: str  # For the daemon's metrics: the served model's.


class Sampling(NamedTuple):
    extras: Mapping[Any, Any]  # The caller's own keys.
    end_tokens: Iterable[int | None]
    max_tokens: int | None
    cache_salt: str | None = None  # A secret: never log it, or put it in a name or an error.
    salt_fault: str | None = None  # Why the salt is unknown, if it is. Nothing is shared then.
