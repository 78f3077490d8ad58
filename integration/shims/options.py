"""The options that both shims take."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

from ngramd.integration.shims.generations import Generation
from ngramd.shm import DraftOptions
from ngramd.shm.arguments import as_int_in_range, check_deadline
from ngramd.shm.limits import DEFAULT_DEADLINE_MS, DRAFT_LEN_MAX, WORKERS_MAX
from ngramd.shm.private_daemon import PRIVATE_WORKERS
from ngramd.shm.segment_file import check_name

LOOKUP_OPTIONS: Final = ("prompt_lookup_min", "prompt_lookup_max")
OPTION_NAMES: Final = ("name", "drafter", *LOOKUP_OPTIONS, "tie", "deadline_ms", "workers")

# The defaults are those of each generation's own `ngram`.
_DEFAULT_LOOKUP_LEN: Final = 5
_DEFAULT_TIES: Final = {Generation.V1: "earliest", Generation.V2: "latest"}
_PLACES: Final = {Generation.V1: 'additional_config["ngramd"]', Generation.V2: "speculator_options"}


@dataclass(frozen=True)
class ShimOptions:
    name: str | None
    workers: int
    deadline_ms: float | None
    draft: DraftOptions


def parse_options(given: Any, k: Any, generation: Generation) -> ShimOptions:
    """Raise `ValueError`, which vLLM reports as a bad configuration, for anything wrong."""
    as_int_in_range(k or 0, "ngramd: num_speculative_tokens", 1, DRAFT_LEN_MAX)
    try:
        return _parse({} if given is None else given, generation)
    except (TypeError, ValueError) as error:
        raise ValueError(f"ngramd's options in {_PLACES[generation]}: {error}") from None


def _parse(given: Any, generation: Generation) -> ShimOptions:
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
    # As in vLLM, one bound alone sets both.
    bounds = [given[option] for option in LOOKUP_OPTIONS if given.get(option) is not None]
    bounds = bounds or [_DEFAULT_LOOKUP_LEN]
    draft = DraftOptions(
        drafter=given.get("drafter", "ngram"),
        prompt_lookup_min=bounds[0],
        prompt_lookup_max=bounds[-1],
        tie=given.get("tie", _DEFAULT_TIES[generation]),
    )
    workers = as_int_in_range(given.get("workers", PRIVATE_WORKERS), "workers", 1, WORKERS_MAX)
    return ShimOptions(name, workers, deadline_ms, draft)


def read_v2_options(speculative_config: Any) -> ShimOptions:
    """On V2, vLLM's top-level lookup bounds count as well as `speculator_options`."""
    given = dict(speculative_config.speculator_options or {})
    for option in LOOKUP_OPTIONS:
        outer, inner = getattr(speculative_config, option), given.get(option)
        if outer is not None and inner not in (None, outer):
            raise ValueError(
                f"ngramd: {option} is {outer} at the top level and {inner!r} in "
                "speculator_options. Give it once."
            )
        given[option] = inner if outer is None else outer
    return parse_options(given, speculative_config.num_speculative_tokens, Generation.V2)
