"""How one request is drafted."""

import numbers
import operator
from collections.abc import Collection, Set
from dataclasses import dataclass, field
from typing import Final

from ngramd.shm.arguments import as_int_in_range, as_token_list, check_history_len
from ngramd.shm.limits import LOOKUP_LEN_MAX, TOKEN_MAX
from ngramd.shm.namespaces import check_namespace

DRAFTERS: Final = ("ngram", "suffix")
TIES: Final = ("earliest", "latest")
STOP_TOKENS_MAX: Final = 1024


@dataclass(frozen=True, kw_only=True)
class DraftOptions:
    """Options for one request, checked when they are made.

    The `ngram` drafter finds the longest suffix of the history, of `prompt_lookup_min` to
    `prompt_lookup_max` tokens, that also occurs earlier, and copies what followed it. `tie` picks
    the earliest occurrence (as vLLM's CPU proposer does) or the latest (as its Triton one does).

    The `suffix` drafter makes its best guess from the history, from `prediction` (text that the
    response is expected to resemble) and from the corpus of `namespace`, which its response then
    joins. It stops where the chance that the whole draft is right falls below `min_confidence`.

    A draft ends where the history would pass `max_model_len`, before an id that is negative or
    not below `vocab_size`, and with the first of `stop_tokens`.
    """

    drafter: str = "ngram"
    prompt_lookup_min: int = 5
    prompt_lookup_max: int = 15
    tie: str = "earliest"
    max_model_len: int | None = None
    vocab_size: int | None = None
    stop_tokens: Collection[int] = ()
    namespace: str | None = None
    min_confidence: float = 0.1
    prediction: Collection[int] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        self._check_choice("drafter", DRAFTERS)
        self._check_choice("tie", TIES)
        self._check_count("prompt_lookup_min", LOOKUP_LEN_MAX)
        self._check_count("prompt_lookup_max", LOOKUP_LEN_MAX)
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError(
                f"prompt_lookup_min ({self.prompt_lookup_min}) is above "
                f"prompt_lookup_max ({self.prompt_lookup_max})"
            )
        for name in ("max_model_len", "vocab_size"):
            if getattr(self, name) is not None:
                self._check_count(name, TOKEN_MAX + 1)
        self._check_stop_tokens()
        self._check_min_confidence()
        self._check_prediction()
        if self.namespace is not None:
            check_namespace(self.namespace)
        for name in ("namespace", "prediction"):
            if getattr(self, name) and self.drafter != "suffix":
                raise ValueError(f'{name} needs drafter="suffix", not {self.drafter!r}')

    def _check_choice(self, name: str, choices: tuple[str, ...]) -> None:
        if getattr(self, name) not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")

    def _check_count(self, name: str, highest: int) -> None:
        object.__setattr__(self, name, as_int_in_range(getattr(self, name), name, 1, highest))

    def _check_stop_tokens(self) -> None:
        given = list(self.stop_tokens) if isinstance(self.stop_tokens, Set) else self.stop_tokens
        tokens = tuple(as_token_list(given, "stop_tokens"))
        if len(tokens) > STOP_TOKENS_MAX:
            raise ValueError(f"stop_tokens holds {len(tokens)} ids; the limit is {STOP_TOKENS_MAX}")
        object.__setattr__(self, "stop_tokens", tokens)

    def _check_min_confidence(self) -> None:
        given: object = self.min_confidence
        if isinstance(given, bool) or not isinstance(given, numbers.Real):
            raise TypeError(f"min_confidence must be a number, not {type(given).__name__}")
        if not 0 <= self.min_confidence <= 1:
            raise ValueError(f"min_confidence must be from 0 to 1, not {self.min_confidence}")
        object.__setattr__(self, "min_confidence", float(given))

    def _check_prediction(self) -> None:
        given = () if self.prediction is None else self.prediction
        check_history_len(operator.length_hint(given), "prediction")  # Before it is read.
        object.__setattr__(self, "prediction", tuple(as_token_list(given, "prediction")))
