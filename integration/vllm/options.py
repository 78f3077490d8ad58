"""Read the adapter's options from vLLM's config, and refuse those that vLLM cannot honor."""

from collections.abc import Mapping
from typing import Any, Final

from ngramd.integration.core.engine import CEILING, HYBRID
from ngramd.integration.core.options import (
    LOOKUP_OPTIONS,
    AdapterOptions,
    parse_adapter_options,
    parse_hybrid,
)
from ngramd.integration.vllm.generations import Generation
from ngramd.shm.arguments import as_int_in_range
from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.options import DRAFTERS, drafters_with

CHAINS_ONLY: Final = "vLLM verifies chains only, so it cannot use a tree. SGLang can"
TIES: Final = {Generation.V1: "earliest", Generation.V2: "latest"}  # As in vLLM's `ngram`.
_EXTRAS: Final = 'additional_config["ngramd"]'
_FIELDS: Final = {Generation.V1: _EXTRAS, Generation.V2: "speculator_options"}


def parse_options(given: Any, k: Any, generation: Generation) -> AdapterOptions:
    """Parse the options. Any error is a `ValueError`, which vLLM reports as a bad configuration."""
    as_int_in_range(k or 0, "ngramd: num_speculative_tokens", 1, DRAFT_LEN_MAX)
    try:
        if isinstance(given, Mapping) and given.get("tree") is True:
            raise ValueError(CHAINS_ONLY)
        return parse_adapter_options({} if given is None else given, {"tie": TIES[generation]})
    except (TypeError, ValueError) as error:
        raise ValueError(f"ngramd's options in {_FIELDS[generation]}: {error}") from None


def parse_hybrid_options(given: Mapping[str, Any]) -> tuple[dict[str, Any], int | None]:
    """Return a hybrid's options without its own two keys, and its ceiling if it must have one."""
    try:
        _, ceiling = parse_hybrid(given, {"tie": TIES[Generation.V2]})
    except (TypeError, ValueError) as error:
        raise ValueError(f"ngramd's options in {_EXTRAS}: {error}") from None
    return {key: value for key, value in given.items() if key not in (HYBRID, CEILING)}, ceiling


def read_v2_options(speculative_config: Any) -> AdapterOptions:
    """Parse `speculator_options` together with vLLM's top-level lookup bounds."""
    given = dict(speculative_config.speculator_options or {})
    for option in LOOKUP_OPTIONS:
        outer, inner = getattr(speculative_config, option) or None, given.get(option)
        if outer is not None and inner not in (None, outer):
            raise ValueError(
                f"ngramd: {option} is {outer} at the top level and {inner!r} in "
                "speculator_options. Give it once."
            )
        given[option] = inner if outer is None else outer
    options = parse_options(given, speculative_config.num_speculative_tokens, Generation.V2)
    gives_confidences = DRAFTERS[options.draft.drafter].gives_confidences
    if speculative_config.enable_adaptive_verification and not gives_confidences:
        raise ValueError(
            "ngramd: enable_adaptive_verification needs confidences, which only the "
            f"{' or '.join(drafters_with('gives_confidences'))} drafter gives. Leave out that or "
            f"the options of {options.draft.drafter}."
        )
    return options
