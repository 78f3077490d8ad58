"""Parse and check the options that every adapter takes."""

import difflib
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

from ngramd.integration.core.engine import CEILING, HYBRID
from ngramd.shm import DraftOptions
from ngramd.shm.arguments import as_int_in_range, check_deadline
from ngramd.shm.limits import DEFAULT_DEADLINE_MS, DRAFT_LEN_MAX, MODES, WORKERS_MAX
from ngramd.shm.namespaces import NESTING
from ngramd.shm.options import (
    DRAFTERS,
    OWN_OPTIONS,
    Choice,
    Switch,
    choose_drafter,
    drafters_with,
    options_of,
)
from ngramd.shm.segment.file import check_name

LOOKUP_OPTIONS: Final = ("prompt_lookup_min", "prompt_lookup_max")
_SWITCHES: Final = {"require_daemon": False, "stream_ordered": True}
OPTION_NAMES: Final = (
    *("name", "drafter", "namespace", "base_namespace", *OWN_OPTIONS, "deadline_ms", "workers"),
    *("engine_name", "mode", "namespace_header"),
    *_SWITCHES,
)
AUTO: Final = "auto"  # This value of `min_confidence` selects the governor.
_NAMESPACES: Final = ("namespace", "base_namespace")
_NAMESPACE_PART_BYTES_MAX: Final = 100  # A name must fit two such parts and a scope.
_HEADER_NAME: Final = re.compile("[A-Za-z0-9][A-Za-z0-9_-]*")
_SECRET_HEADERS: Final = ("api-key", "authorization", "cookie", "proxy-authorization", "x-api-key")
_LOOKUP_DEFAULTS: Final = dict.fromkeys(LOOKUP_OPTIONS, 5)  # As in vLLM's own `ngram`.


@dataclass(frozen=True)
class AdapterOptions:
    name: str | None
    workers: int | None  # None sizes a private daemon to fit the engine.
    deadline_ms: float | None
    namespace: str | None  # Neither namespace is scoped to the tokenizer yet.
    base_namespace: str | None
    namespace_header: str | None  # If set, only this HTTP header can give a request a namespace.
    draft: DraftOptions
    engine_name: str | None  # None stands for the served model's name.
    mode: str  # It applies while the daemon has no switch for that name.
    is_governed: bool  # The governor then trims drafts, so `draft.min_confidence` is 0.
    require_daemon: bool
    stream_ordered: bool


def parse_adapter_options(given: Any, defaults: Mapping[str, Any]) -> AdapterOptions:
    """Parse `given` over the engine's drafter `defaults`, or raise `TypeError` or `ValueError`."""
    if not isinstance(given, Mapping):
        raise TypeError(f"expected a JSON object, not {type(given).__name__}")
    for option in given:
        if option not in OPTION_NAMES:
            guesses = difflib.get_close_matches(str(option), OPTION_NAMES, n=1)
            hint = f"Did you mean {guesses[0]!r}? " if guesses else ""
            raise ValueError(
                f"unknown option {option!r}. {hint}The options are: {', '.join(OPTION_NAMES)}"
            )
    name = given.get("name")
    if name is not None:
        check_name(name)
    deadline_ms = given.get("deadline_ms", DEFAULT_DEADLINE_MS)
    check_deadline(deadline_ms)
    namespace, base = (_read_namespace(given, option) for option in _NAMESPACES)
    if base and base == namespace:
        raise ValueError("base_namespace is never added to, so it must differ from namespace")
    if (engine_name := given.get("engine_name")) is not None:
        check_namespace_part(engine_name, "engine_name")
    workers = given.get("workers")
    if workers is not None:
        workers = as_int_in_range(workers, "workers", 1, WORKERS_MAX)
    present = {option: value for option, value in given.items() if value is not None}
    switches = {switch: present.get(switch, default) for switch, default in _SWITCHES.items()}
    for switch, value in switches.items():
        Switch().check(value, switch)
    mode = Choice(MODES).check(present.get("mode", MODES[0]), "mode")
    draft = _parse_drafter(present, defaults)
    is_governed = DRAFTERS[draft.drafter].gives_confidences and _wants_governor(present)
    header = _read_header_name(given.get("namespace_header"))
    return AdapterOptions(
        name,
        workers,
        deadline_ms,
        namespace,
        base,
        header,
        draft,
        engine_name,
        mode,
        is_governed,
        **switches,
    )


def parse_hybrid(
    given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[AdapterOptions, int | None]:
    """Parse the options for drafting beside a head. Return the ceiling too, if one is given."""
    given = dict(given)
    if given.pop(HYBRID, True) is not True:
        raise ValueError(f"{HYBRID} must be true or false")
    if (ceiling := given.pop(CEILING, None)) is not None:
        ceiling = as_int_in_range(ceiling, CEILING, 1, DRAFT_LEN_MAX)
    options = parse_adapter_options(given, defaults)
    if options.draft.tree:
        raise ValueError("the hybrid drafts chains only, so leave out tree")
    if not DRAFTERS[options.draft.drafter].gives_confidences:
        raise ValueError(
            "the merge with a head needs confidences, which only the "
            f"{' or '.join(drafters_with('gives_confidences'))} drafter gives"
        )
    if ceiling is None and not options.is_governed:
        raise ValueError(
            f"with a fixed min_confidence every position is verified, so give {CEILING} too"
        )
    return options, ceiling


def _read_namespace(given: Mapping[str, Any], option: str) -> str | None:
    namespace: str | None = given.get(option)
    if namespace is not None:
        check_namespace_part(namespace, option)
        if NESTING in namespace:
            raise ValueError(f"{option} cannot hold {NESTING!r}, which starts a request's part")
    return namespace


def _read_header_name(name: Any) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
        raise ValueError(
            "namespace_header must be the name of an HTTP header, such as X-Tenant, not "
            + reprlib.repr(name)
        )
    if name.lower() in _SECRET_HEADERS:
        raise ValueError(
            f"namespace_header cannot be {name}, which holds a secret: namespaces appear in logs "
            "and metrics. Have the gateway put the tenant's name in a header of its own."
        )
    return name


def _wants_governor(given: dict[str, Any]) -> bool:
    value = given.get("min_confidence", AUTO)
    if isinstance(value, str) and value != AUTO:
        raise TypeError(f'min_confidence must be a number or "{AUTO}", not {reprlib.repr(value)}')
    return isinstance(value, str)


def _parse_drafter(given: dict[str, Any], defaults: Mapping[str, Any]) -> DraftOptions:
    owners = {name: option.drafter for name, option in OWN_OPTIONS.items() if name in given}
    drafter = choose_drafter(given)
    reason = next((name for name, owner in owners.items() if owner == drafter), None)
    if "drafter" in given:
        drafter, reason = DraftOptions(drafter=given["drafter"]).drafter, "drafter"
    misplaced = [name for name, owner in owners.items() if owner != drafter]
    if not DRAFTERS[drafter].takes_namespace:
        misplaced[:0] = [option for option in (*_NAMESPACES, "namespace_header") if option in given]
    if misplaced:
        raise ValueError(
            f"{misplaced[0]} is not an option of the {drafter} drafter, which {reason} selects. "
            "Leave one of them out."
        )
    values = {**_LOOKUP_DEFAULTS, **defaults}
    if bounds := [given[name] for name in LOOKUP_OPTIONS if name in given]:
        values |= dict.fromkeys(LOOKUP_OPTIONS, bounds[0])  # As in vLLM, one alone sets both.
    values |= given
    if _wants_governor(given):
        values["min_confidence"] = 0.0
    own = {name: values[name] for name in options_of(drafter) if name in values}
    return DraftOptions(drafter=drafter, **own)


def check_namespace_part(part: Any, what: str) -> None:
    """Require text that is safe on a terminal. Errors do not quote it, as it may be a secret."""
    if not isinstance(part, str):
        raise TypeError(f"{what} must be a string, not {type(part).__name__}")
    if not part.isprintable() or not 1 <= len(part.encode()) <= _NAMESPACE_PART_BYTES_MAX:
        raise ValueError(f"{what} must be 1 to {_NAMESPACE_PART_BYTES_MAX} bytes of printable text")
