"""Each request's `DraftOptions`: the engine's, with the caller's namespace and prediction.

Callers put those in `SamplingParams.extra_args`, which the HTTP API calls `vllm_xargs`. vLLM has
accepted the request by then, so a bad value is logged and costs that request's drafts alone.
"""

import array
import dataclasses
import functools
import reprlib
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from ngramd.integration.namespaces import scope_of
from ngramd.integration.vllm.guard import logger
from ngramd.integration.vllm.options import NESTING, ShimOptions, check_namespace_part
from ngramd.shm import DraftOptions
from ngramd.shm.options import DRAFTERS, drafters_with

_PREFIX: Final = "ngramd"
_NAMESPACE_KEY: Final = f"{_PREFIX}_namespace"
_PREDICTION_KEY: Final = f"{_PREFIX}_prediction"
PREDICTION_CHARACTERS_MAX: Final = 65_536  # The whole engine waits while text is tokenized.


class RequestOptions:
    def __init__(self, options: ShimOptions, model_config: Any, max_model_len: int | None) -> None:
        vocab_size = model_config.get_vocab_size()
        self._unshared = self._default = dataclasses.replace(
            options.draft, max_model_len=max_model_len, vocab_size=vocab_size
        )
        traits = DRAFTERS[options.draft.drafter]
        self._takes_extras = traits.takes_namespace or traits.takes_prediction
        if not self._takes_extras:
            return
        self._engine_namespace = options.namespace or ""
        self._prediction_len_max: int = model_config.max_model_len
        # Now, since to load it for a request would stall all the others.
        self._tokenizer, vocabulary = _load_tokenizer(model_config)
        self._encode = functools.lru_cache(1)(self._encode_once)  # Samples share a prediction.
        self._scope = scope_of(vocabulary or {model_config.tokenizer: vocab_size})
        if options.namespace:
            namespace = options.namespace + self._scope
            self._default = dataclasses.replace(self._unshared, namespace=namespace)
            logger.info("ngramd shares responses in the namespace %r", namespace)

    def choose(self, sampling_params: Any) -> DraftOptions:
        """With None, or after any mistake, a request shares nothing: it may belong apart."""
        if sampling_params is None:
            return self._unshared
        try:
            return self._read(sampling_params.extra_args or {})
        except Exception as error:
            logger.warning("ngramd gives a request no namespace and no prediction: %s", error)
            return self._unshared

    def _read(self, extra_args: Mapping[Any, Any]) -> DraftOptions:
        given = [key for key in extra_args if str(key).lower().startswith(_PREFIX)]
        if not given:
            return self._default
        for key in given:
            if key not in (_NAMESPACE_KEY, _PREDICTION_KEY):
                raise ValueError(
                    f"{reprlib.repr(key)} is neither {_NAMESPACE_KEY} nor {_PREDICTION_KEY}"
                )
        if not self._takes_extras:
            able, ours = " or ".join(drafters_with("takes_namespace")), self._default.drafter
            raise ValueError(f"{given[0]} needs the {able} drafter, and the engine uses {ours}")
        namespace = self._default.namespace
        if _NAMESPACE_KEY in extra_args:
            namespace = self._nest(extra_args[_NAMESPACE_KEY])
        prediction = self._read_prediction(extra_args.get(_PREDICTION_KEY))
        return dataclasses.replace(self._unshared, namespace=namespace, prediction=prediction)

    def _nest(self, given: Any) -> str | None:
        """Always under the engine's, so that no caller can name what an operator has named."""
        if given is None or given == "":
            return None
        check_namespace_part(given, _NAMESPACE_KEY)
        return f"{self._engine_namespace}{NESTING}{given}{self._scope}"

    def _read_prediction(self, given: Any) -> Any:
        if isinstance(given, str):
            given = self._encode(given[:PREDICTION_CHARACTERS_MAX])
        if given is None:
            return ()
        if not isinstance(given, list | tuple):
            raise TypeError(
                f"{_PREDICTION_KEY} must be text or token ids, not {type(given).__name__}"
            )
        try:
            return np.asarray(array.array("i", given[: self._prediction_len_max]))
        except (TypeError, OverflowError):
            raise ValueError(f"{_PREDICTION_KEY} holds something that is not a token id") from None

    def _encode_once(self, text: str) -> Any:
        if self._tokenizer is None:
            raise ValueError(
                f"this engine has no tokenizer, so {_PREDICTION_KEY} must be token ids"
            )
        return self._tokenizer.encode(text, add_special_tokens=False)


def _load_tokenizer(model_config: Any) -> tuple[Any, Mapping[str, int] | None]:
    """With its vocabulary. None under `--skip-tokenizer-init`, or if it is not on this host."""
    if model_config.skip_tokenizer_init:
        return None, None
    try:
        from vllm.tokenizers import cached_tokenizer_from_config

        tokenizer = cached_tokenizer_from_config(model_config)
        return tokenizer, tokenizer.get_vocab()
    except Exception as error:
        logger.warning("ngramd goes on without the tokenizer: %s", error)
        return None, None
