"""Write and read the settings that select ngramd in SGLang. This imports nothing of SGLang."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, Final

from ngramd.integration.core.engine import CEILING, HYBRID
from ngramd.integration.core.options import AdapterOptions, parse_adapter_options, parse_hybrid

ALGORITHM: Final = "NGRAMD"
SERIES: Final = "1.0"  # The worker overrides private methods, so each series must be tested.
OPTIONS_VARIABLE: Final = "NGRAMD_SGLANG_OPTIONS"  # SGLang has no flag for a plug-in's options.
RUNNING_REQUESTS_MAX: Final = 4096  # SGLang runs no more at once, unless it is told to.


def engine_arguments(k: int) -> dict[str, Any]:
    """Return keyword arguments for `sglang.Engine`, which counts the root as a draft token."""
    return {"speculative_algorithm": ALGORITHM, "speculative_num_draft_tokens": k + 1}


def environment(options: dict[str, Any]) -> dict[str, str]:
    return {OPTIONS_VARIABLE: json.dumps(options)} if options else {}


def wants_hybrid() -> bool:
    """Return whether the options ask ngramd to draft beside a head, even if they are invalid."""
    try:
        with _reading_options() as given:
            return isinstance(given, dict) and given.get(HYBRID) not in (None, False)
    except ValueError:
        return HYBRID in os.environ[OPTIONS_VARIABLE]


def read_options(can_verify_trees: bool) -> AdapterOptions:
    """Return the options in the environment. Raise `ValueError` if they are invalid."""
    with _reading_options() as given:
        if isinstance(given, dict):
            given.pop(HYBRID, None)
            if CEILING in given:
                raise ValueError(f"{CEILING} is for the hybrid. Use --speculative-num-draft-tokens")
        options = parse_adapter_options(given, {"tree": True})
        if given.get("stream_ordered") is not None:
            raise ValueError("stream_ordered is for vLLM and the hybrid. NGRAMD waits on the host")
    if options.draft.tree and not can_verify_trees:
        return parse_adapter_options(given | {"tree": False}, {})
    return options


def read_hybrid_options() -> tuple[AdapterOptions, int | None]:
    """Return a hybrid's options, and its ceiling if one is given. Raise as `read_options` does."""
    with _reading_options() as given:
        return parse_hybrid(given, {"tree": False})


@contextlib.contextmanager
def _reading_options() -> Iterator[Any]:
    """Yield the variable's JSON value, and name the variable in any error about it."""
    try:
        yield json.loads(os.environ.get(OPTIONS_VARIABLE) or "{}")
    except json.JSONDecodeError as error:
        raise ValueError(f"ngramd's options in {OPTIONS_VARIABLE} are not JSON: {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"ngramd's options in {OPTIONS_VARIABLE}: {error}") from None
