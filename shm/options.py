"""Which drafters exist, and how one request is drafted.

A new drafter is an entry in DRAFTERS and the folder of that name in `daemon/drafters`. A new option
of a drafter is a field of `DraftOptions` made by `_own`. The wire, the command's flags and the
engines' options all follow from this file.
"""

import hashlib
import math
import numbers
import operator
import reprlib
from collections.abc import Collection, Set
from dataclasses import dataclass, field, fields
from typing import Any, Final, NamedTuple, TypeAlias

from ngramd.shm.arguments import as_int_in_range, as_token_list, check_history_len
from ngramd.shm.limits import DRAFT_LEN_MAX, LOOKUP_LEN_MAX, TOKEN_MAX
from ngramd.shm.namespaces import check_namespace

DEFAULT_DRAFTER: Final = "suffix"
STOP_TOKENS_MAX: Final = 1024  # This bounds `banned_tokens` too.
PROBABILITY_SCALE: Final = 1 << 30  # A probability of 1 is encoded as this.
_NOT_GIVEN: Final[Any] = object()  # Unlike None, no caller can pass this by mistake.


class Traits(NamedTuple):
    """What a client must know of a drafter."""

    load: int = 1  # What a request costs a worker, in `ngram` requests.
    gives_confidences: bool = False
    takes_namespace: bool = False
    takes_prediction: bool = False
    takes_chunks: bool = False  # It can draft before the start of a history has arrived.
    takes_tree: bool = False


DRAFTERS: Final = {
    "ngram": Traits(),
    "suffix": Traits(
        8,
        gives_confidences=True,
        takes_namespace=True,
        takes_prediction=True,
        takes_chunks=True,
        takes_tree=True,
    ),
}


@dataclass(frozen=True)
class Count:
    """An integer option, from 1 to `highest`."""

    highest: int

    @property
    def words(self) -> range:
        return range(1, self.highest + 1)

    def check(self, value: Any, name: str) -> int:
        return as_int_in_range(value, name, 1, self.highest)

    def encode(self, value: Any) -> int:
        return int(value)


@dataclass(frozen=True)
class Choice:
    choices: tuple[str, ...]

    @property
    def words(self) -> range:
        return range(len(self.choices))

    def check(self, value: Any, name: str) -> Any:
        if value not in self.choices:
            raise ValueError(f"{name} must be one of {self.choices}, not {value!r}")
        return value

    def encode(self, value: Any) -> int:
        return self.choices.index(value)


@dataclass(frozen=True)
class Probability:
    words = range(PROBABILITY_SCALE + 1)

    def check(self, value: Any, name: str) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
        if value < 0 or not value <= 1:
            raise ValueError(f"{name} must be from 0 to 1, not {value}")
        return float(value)

    def encode(self, value: Any) -> int:
        return math.ceil(float(value) * PROBABILITY_SCALE)


@dataclass(frozen=True)
class Switch:
    words = range(2)

    def check(self, value: Any, name: str) -> bool:
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be true or false, not {reprlib.repr(value)}")
        return value

    def encode(self, value: Any) -> int:
        return int(value)


# Each kind checks a value, and encodes it for the drafter as one int32 in the range `words`.
OptionKind: TypeAlias = Count | Choice | Probability | Switch


class OwnOption(NamedTuple):
    """An option that belongs to one drafter. The other drafters ignore it."""

    drafter: str
    default: Any
    kind: OptionKind
    meaning: str


def _own(drafter: str, default: Any, kind: OptionKind, meaning: str) -> Any:
    """Declare a drafter's option. Its default is filled in late, as giving it picks a drafter."""
    return field(default=_NOT_GIVEN, metadata={"own": OwnOption(drafter, default, kind, meaning)})


_LOOKUP_LEN: Final = Count(LOOKUP_LEN_MAX)
TIES: Final = ("earliest", "latest")
_TRAITS_NEEDED: Final = {
    "namespace": "takes_namespace",
    "base_namespace": "takes_namespace",
    "prediction": "takes_prediction",
    "tree": "takes_tree",
}


@dataclass(frozen=True, kw_only=True)
class DraftOptions:
    """Options for one request, checked when they are made.

    `drafter` is by default `suffix`, or `ngram` if one of that drafter's options is given.

    The `ngram` drafter finds the longest run of the history's last tokens, `prompt_lookup_min` to
    `prompt_lookup_max` of them, that also occurs earlier, and copies what followed it. `tie` picks
    the earliest occurrence (as vLLM's CPU proposer does) or the latest (as its Triton one does).

    The `suffix` drafter makes its best guess from the history, from `prediction` (text that the
    response is expected to resemble) and from the corpus of `namespace`, which its response then
    joins. It also drafts from `base_namespace`, and never adds to that. It stops where the
    draft's cumulative probability falls below `min_confidence`. With `tree` it drafts the likeliest
    nodes of a tree, and not one path.

    A draft holds at most `max_draft_tokens`. A path ends where the history would pass
    `max_model_len`, before an id that is negative, not below `vocab_size` or one of
    `banned_tokens`, and with the first of `stop_tokens`.
    """

    drafter: str = _NOT_GIVEN
    prompt_lookup_min: int = _own("ngram", 5, _LOOKUP_LEN, "the shortest n-gram to look up")
    prompt_lookup_max: int = _own("ngram", 15, _LOOKUP_LEN, "the longest n-gram to look up")
    tie: str = _own("ngram", "earliest", Choice(TIES), "which occurrence to copy from")
    max_model_len: int | None = None
    vocab_size: int | None = None
    stop_tokens: Collection[int] = ()
    namespace: str | None = None
    min_confidence: float = _own(
        "suffix", 0.1, Probability(), "end a draft below this cumulative probability"
    )
    prediction: Collection[int] = field(default=(), repr=False)
    banned_tokens: Collection[int] = ()
    max_draft_tokens: int | None = None
    tree: bool = _own("suffix", False, Switch(), "draft a tree of k nodes, and not a chain")
    base_namespace: str | None = None

    def __post_init__(self) -> None:
        given = [name for name in OWN_OPTIONS if getattr(self, name) is not _NOT_GIVEN]
        if self.drafter is _NOT_GIVEN:
            self._set("drafter", choose_drafter(given))
        traits = DRAFTERS[Choice(tuple(DRAFTERS)).check(self.drafter, "drafter")]
        for name, option in OWN_OPTIONS.items():
            value = getattr(self, name) if name in given else option.default
            self._set(name, option.kind.check(value, name))
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError(
                f"prompt_lookup_min ({self.prompt_lookup_min}) is above "
                f"prompt_lookup_max ({self.prompt_lookup_max})"
            )
        for name in ("max_model_len", "vocab_size"):
            if getattr(self, name) is not None:
                self._set(name, as_int_in_range(getattr(self, name), name, 1, TOKEN_MAX + 1))
        if self.max_draft_tokens is not None:
            limit = as_int_in_range(self.max_draft_tokens, "max_draft_tokens", 0, DRAFT_LEN_MAX)
            self._set("max_draft_tokens", limit)
        self._check_token_set("stop_tokens")
        self._check_token_set("banned_tokens")
        self._check_prediction()
        self._check_namespaces()
        for name, trait in _TRAITS_NEEDED.items():
            if getattr(self, name) and not getattr(traits, trait):
                able = " or ".join(f'"{one}"' for one in drafters_with(trait))
                raise ValueError(f"{name} needs drafter={able}, not {self.drafter!r}")

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_namespaces(self) -> None:
        for namespace in (self.namespace, self.base_namespace):
            if namespace is not None:
                check_namespace(namespace)
        if self.base_namespace and self.base_namespace == self.namespace:
            raise ValueError("base_namespace is never added to, so it must differ from namespace")

    def _check_token_set(self, name: str) -> None:
        given = getattr(self, name)
        if given.__class__ is tuple and not given:
            return
        tokens = tuple(as_token_list(list(given) if isinstance(given, Set) else given, name))
        if len(tokens) > STOP_TOKENS_MAX:
            raise ValueError(f"{name} holds {len(tokens)} ids; the limit is {STOP_TOKENS_MAX}")
        self._set(name, tokens)

    def _check_prediction(self) -> None:
        given = () if self.prediction is None else self.prediction
        check_history_len(operator.length_hint(given), "prediction")  # Before we copy it.
        self._set("prediction", tuple(as_token_list(given, "prediction")))


@dataclass(frozen=True, kw_only=True)
class EngineOptions(DraftOptions):
    """Options that also say where the response ends, as an engine may send tokens past that."""

    end_tokens: Collection[int] = ()  # The response ends with the first of these.
    end_len: int | None = None  # The response ends when the history is this long.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_token_set("end_tokens")


OWN_OPTIONS: Final[dict[str, OwnOption]] = {
    one.name: one.metadata["own"] for one in fields(DraftOptions) if one.metadata
}


def choose_drafter(given: Collection[str]) -> str:
    """Return the default drafter, unless one of these options belongs to another."""
    owners = (option.drafter for name, option in OWN_OPTIONS.items() if name in given)
    return next((owner for owner in owners if owner != DEFAULT_DRAFTER), DEFAULT_DRAFTER)


def options_of(drafter: str) -> dict[str, OwnOption]:
    return {name: option for name, option in OWN_OPTIONS.items() if option.drafter == drafter}


def load_of(drafter: str, tree: bool) -> int:
    """Return a request's `Traits.load`, raised by half for a tree, which takes more look-ups."""
    load = DRAFTERS[drafter].load
    return load + load // 2 if tree else load


def drafters_with(trait: str) -> list[str]:
    return [name for name, traits in DRAFTERS.items() if getattr(traits, trait)]


def digest_drafters() -> int:
    """Hash the drafters and their options. Client and daemon must agree, or options are misread."""
    listed = [(name, [(k, v.kind) for k, v in options_of(name).items()]) for name in DRAFTERS]
    return int.from_bytes(hashlib.sha256(repr(listed).encode()).digest()[:7], "little")
