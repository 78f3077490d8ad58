"""Write and read the settings that select ngramd in SGLang. This imports nothing of SGLang."""

import json
import os
from typing import Any, Final

from ngramd.integration.core.options import AdapterOptions, parse_adapter_options

ALGORITHM: Final = "NGRAMD"
SERIES: Final = "1.0"  # The worker overrides private methods, so each series must be tested.
OPTIONS_VARIABLE: Final = "NGRAMD_SGLANG_OPTIONS"  # SGLang has no flag for a plug-in's options.
RUNNING_REQUESTS_MAX: Final = 4096  # SGLang runs no more at once, unless it is told to.


def engine_arguments(k: int) -> dict[str, Any]:
    """Return keyword arguments for `sglang.Engine`, which counts the root as a draft token."""
    return {"speculative_algorithm": ALGORITHM, "speculative_num_draft_tokens": k + 1}


def environment(options: dict[str, Any]) -> dict[str, str]:
    return {OPTIONS_VARIABLE: json.dumps(options)} if options else {}


def read_options(can_verify_trees: bool) -> AdapterOptions:
    """Return the options in the environment. Raise `ValueError` if they are invalid."""
    try:
        given = json.loads(os.environ.get(OPTIONS_VARIABLE) or "{}")
        options = parse_adapter_options(given, {"tree": True})
        if given.get("stream_ordered") is not None:
            raise ValueError("stream_ordered is for vLLM. SGLang waits on the host anyway")
    except json.JSONDecodeError as error:
        raise ValueError(f"ngramd's options in {OPTIONS_VARIABLE} are not JSON: {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"ngramd's options in {OPTIONS_VARIABLE}: {error}") from None
    if options.draft.tree and not can_verify_trees:
        return parse_adapter_options(given | {"tree": False}, {})
    return options
