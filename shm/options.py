"""How one request is drafted."""

from collections.abc import Collection, Set
from dataclasses import dataclass
from typing import Final

from ngramd.shm.arguments import as_int_in_range, as_token_list
from ngramd.shm.limits import LOOKUP_LEN_MAX, TOKEN_MAX

DRAFTERS: Final = ("ngram",)
TIES: Final = ("earliest", "latest")
STOP_TOKENS_MAX: Final = 1024


@dataclass(frozen=True, kw_only=True)
class DraftOptions:
    """Options for one request, checked when they are made.

    The `ngram` drafter finds the longest suffix of the history, of `prompt_lookup_min` to
    `prompt_lookup_max` tokens, that also occurs earlier, and copies what followed it. `tie` picks
    the earliest occurrence (as vLLM's CPU proposer does) or the latest (as its Triton one does).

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
