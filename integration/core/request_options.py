"""Build a request's `DraftOptions` from the engine's options and the caller's `ngramd_*` keys.

The engine has accepted the request by then, so a bad value is logged and affects only its drafts.
"""

import array
import contextlib
import dataclasses
import functools
import logging
import re
import reprlib
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from ngramd.integration.core.engine import VOUCHED_KEY, Engine, Sampling
from ngramd.integration.core.namespaces import salted_scope, scope_of
from ngramd.integration.core.options import AdapterOptions, check_namespace_part
from ngramd.shm import DraftOptions
from ngramd.shm.arguments import as_int
from ngramd.shm.limits import DRAFT_LEN_MAX, TOKEN_MAX
from ngramd.shm.namespaces import NESTING
from ngramd.shm.options import DRAFTERS, STOP_TOKENS_MAX, EngineOptions, drafters_with

_PREFIX: Final = "ngramd"
_NAMESPACE_KEY: Final = f"{_PREFIX}_namespace"
PREDICTION_KEY: Final = f"{_PREFIX}_prediction"
_LIMIT_KEY: Final = f"{_PREFIX}_max_draft_tokens"
_KEYS: Final = (_NAMESPACE_KEY, PREDICTION_KEY, _LIMIT_KEY)
PREDICTION_CHARACTERS_MAX: Final = 65_536  # The whole engine waits while text is tokenized.
_UNVOUCHED: Final = (
    "ngramd gives a request no namespace: nothing read its %s header. `vllm serve` needs its "
    "Python frontend, and --middleware ngramd.integration.NamespaceMiddleware"
)
# Model configs use these names for the placeholder ids that an encoder's output replaces.
_PLACEHOLDER_NAME: Final = re.compile(
    "(image|video|audio|img_context|media_placeholder)_token_(id|index)"
)


class RequestOptions:
    def __init__(self, options: AdapterOptions, engine: Engine) -> None:
        model = engine.model
        self._logger = logger = engine.logger
        self._plain = dataclasses.replace(
            options.draft,
            max_model_len=engine.max_model_len,
            vocab_size=model.vocab_size,
            banned_tokens=_find_placeholders(model.hf_config),
        )
        self._namespace = options.namespace  # Each request adds its own scope to this.
        self._header = options.namespace_header
        self._read_apart = (_LIMIT_KEY, VOUCHED_KEY) if self._header else (_LIMIT_KEY,)
        traits = DRAFTERS[options.draft.drafter]
        self._takes_extras = traits.takes_namespace or traits.takes_prediction
        if self._takes_extras:
            self._prediction_len_max = model.context_len
            # Loading it later, for one request, would stall all the others.
            self._tokenizer, vocabulary = _load_tokenizer(engine)
            self._encode = functools.lru_cache(1)(
                self._encode_uncached
            )  # Samples share a prediction.
            self._scope = scope_of(vocabulary or {model.tokenizer_name: model.vocab_size})
        if options.base_namespace:
            base = options.base_namespace + self._scope
            self._plain = dataclasses.replace(self._plain, base_namespace=base)
            logger.info("ngramd drafts for every request from the base %r", base)
        if self._header:
            logger.info(
                "ngramd shares responses in the namespace %r, where TENANT is each request's %s "
                "header. A request without it shares nothing",
                f"{self._namespace or ''}{NESTING}TENANT{self._scope}",
                self._header,
            )
        elif self._namespace:
            logger.info(
                "ngramd shares responses in the namespace %r", self._namespace + self._scope
            )
        elif self._takes_extras:
            logger.info(
                "ngramd shares nothing between requests, unless they give %s. With the option "
                "`namespace` it drafts from earlier responses too, which is faster",
                _NAMESPACE_KEY,
            )
        else:
            logger.info("ngramd shares nothing: the %s drafter cannot", options.draft.drafter)

    def choose(self, sampling: Sampling | None, prompt_len: int) -> DraftOptions:
        """Return a request's options. To be safe, it shares nothing after None or a bad value."""
        if sampling is None:
            return self._plain
        chosen: dict[str, Any] = {}
        try:
            chosen["max_draft_tokens"] = read_limit(sampling.extras, self._logger)
            chosen |= self._read_sharing(sampling)
        except Exception as error:
            self._logger.warning("ngramd gives a request no namespace and no prediction: %s", error)
        if self._takes_extras:  # `ngram` stores nothing, and drafts just as vLLM's own does.
            chosen |= _read_end(sampling, prompt_len)
        return EngineOptions(**vars(self._plain) | chosen)

    def _read_sharing(self, sampling: Sampling) -> dict[str, Any]:
        extras = sampling.extras
        given = [
            k for k in extras if str(k).lower().startswith(_PREFIX) and k not in self._read_apart
        ]
        for key in given:
            if key not in _KEYS:
                raise ValueError(f"{reprlib.repr(key)} is neither {' nor '.join(_KEYS)}")
        if given and not self._takes_extras:
            able, ours = " or ".join(drafters_with("takes_namespace")), self._plain.drafter
            raise ValueError(f"{given[0]} needs the {able} drafter, and the engine uses {ours}")
        namespace = self._namespace
        if self._header:
            namespace = self._nest(self._read_vouched(sampling))
        elif _NAMESPACE_KEY in extras:
            namespace = self._nest(extras[_NAMESPACE_KEY])
        if namespace and sampling.salt_fault:
            self._logger.warning("ngramd gives a request no namespace: %s", sampling.salt_fault)
            namespace = None
        elif namespace:
            # The salt goes after the "@", so that a command on the bare name covers every salt.
            namespace += salted_scope(self._scope, sampling.cache_salt)
        prediction = self._read_prediction(extras.get(PREDICTION_KEY))
        return {"namespace": namespace, "prediction": prediction}

    def _read_vouched(self, sampling: Sampling) -> str | None:
        """Return the gateway's name for the tenant. A caller can opt out, but not name another."""
        if sampling.vouched_namespace is None:
            self._logger.warning(_UNVOUCHED, self._header)
        has_opted_out = sampling.extras.get(_NAMESPACE_KEY, True) in (None, "")
        return None if has_opted_out else sampling.vouched_namespace

    def _nest(self, given: Any) -> str | None:
        """Nest a caller's namespace under the engine's, so that it cannot name an operator's."""
        if given is None or given == "":
            return None
        if type(given) is int:  # Not a bool, nor a float, whose digits may have been rounded.
            given = str(given)
        if not isinstance(given, str):
            kind = type(given).__name__
            raise TypeError(f"{_NAMESPACE_KEY} must be a string or an integer, not {kind}")
        check_namespace_part(given, _NAMESPACE_KEY)
        return f"{self._namespace or ''}{NESTING}{given}"

    def _read_prediction(self, given: Any) -> Any:
        if isinstance(given, str):
            given = self._encode(given[:PREDICTION_CHARACTERS_MAX])
        if given is None:
            return ()
        if not isinstance(given, list | tuple):
            raise TypeError(
                f"{PREDICTION_KEY} must be text or token ids, not {type(given).__name__}"
            )
        try:
            return np.asarray(array.array("i", given[: self._prediction_len_max]))
        except (TypeError, OverflowError):
            raise ValueError(f"{PREDICTION_KEY} holds something that is not a token id") from None

    def _encode_uncached(self, text: str) -> Any:
        if self._tokenizer is None:
            raise ValueError(f"this engine has no tokenizer, so {PREDICTION_KEY} must be token ids")
        return self._tokenizer.encode(text, add_special_tokens=False)


def read_limit(extras: Mapping[Any, Any], logger: logging.Logger) -> int | None:
    if _LIMIT_KEY not in extras or (given := extras[_LIMIT_KEY]) is None:
        return None
    with contextlib.suppress(TypeError):
        if (limit := as_int(given, _LIMIT_KEY)) >= 0:
            return min(limit, DRAFT_LEN_MAX)
    fault = "negative" if type(given) is int else f"of the type {type(given).__name__}"
    message = "ngramd ignores a request's %s, which must be an integer from 0 up, and is %s"
    logger.warning(message, _LIMIT_KEY, fault)
    return None


def _read_end(sampling: Sampling, prompt_len: int) -> dict[str, Any]:
    ids, max_tokens = sampling.end_tokens, sampling.max_tokens
    return {
        "end_tokens": [i for i in ids if i is not None and 0 <= i <= TOKEN_MAX][:STOP_TOKENS_MAX],
        "end_len": max_tokens and min(prompt_len + max_tokens, TOKEN_MAX),
    }


def _find_placeholders(root: Any) -> list[int]:
    """Return the multimodal placeholder ids. In a draft, one would stand for absent media."""
    configs = root, getattr(root, "thinker_config", None), getattr(root, "text_config", None)
    fields = [item for config in configs for item in getattr(config, "__dict__", {}).items()]
    ids = [value for name, value in fields if _PLACEHOLDER_NAME.fullmatch(name)]
    return sorted({value for value in ids if type(value) is int})


def _load_tokenizer(engine: Engine) -> tuple[Any, Mapping[str, int] | None]:
    """Return the tokenizer and its vocabulary, or Nones if it is skipped or cannot be loaded."""
    try:
        tokenizer = engine.model.load_tokenizer()
        return tokenizer, None if tokenizer is None else tokenizer.get_vocab()
    except Exception as error:
        engine.logger.warning("ngramd goes on without the tokenizer: %s", error)
        return None, None
