"""How SGLang is told to use ngramd, and with which options. This imports nothing of SGLang."""

import json
import os
from typing import Any, Final

from ngramd.integration.core.options import ShimOptions, parse_shim_options
from ngramd.shm.limits import DRAFT_LEN_MAX

ALGORITHM: Final = "NGRAMD"
SERIES: Final = "1.0"  # The worker overrides private methods, so each series must be tested.
OPTIONS_VARIABLE: Final = "NGRAMD_SGLANG_OPTIONS"  # SGLang has no flag for a plug-in's options.


def engine_arguments(k: int) -> dict[str, Any]:
    """Keyword arguments for `sglang.Engine`. It counts the root among a tree's nodes."""
    return {"speculative_algorithm": ALGORITHM, "speculative_num_draft_tokens": k + 1}


def environment(options: dict[str, Any]) -> dict[str, str]:
    return {OPTIONS_VARIABLE: json.dumps(options)} if options else {}


def read_options(settings: Any) -> ShimOptions:
    """`settings` has SGLang's resolved `speculative_` arguments. Raise `ValueError` if unfit."""
    nodes = settings.speculative_num_draft_tokens
    if not 2 <= nodes <= DRAFT_LEN_MAX + 1:
        allowed = f"from 2 to {DRAFT_LEN_MAX + 1}"
        raise ValueError(f"ngramd needs --speculative-num-draft-tokens {allowed}, not {nodes}")
    if settings.speculative_ngram_external_corpus_path is not None:
        raise ValueError(
            "ngramd cannot use --speculative-ngram-external-corpus-path. Leave it out: a daemon "
            "learns from the responses in a namespace, and `ngramd corpus import` loads another's."
        )
    verifies_trees = settings.speculative_eagle_topk > 1  # Or attention may ignore the mask.
    try:
        given = json.loads(os.environ.get(OPTIONS_VARIABLE) or "{}")
        options = parse_shim_options(given, {"tree": verifies_trees})
        if given.get("stream_ordered") is not None:
            raise ValueError("stream_ordered is for vLLM. SGLang waits on the host anyway")
    except json.JSONDecodeError as error:
        raise ValueError(f"ngramd's options in {OPTIONS_VARIABLE} are not JSON: {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"ngramd's options in {OPTIONS_VARIABLE}: {error}") from None
    if options.draft.tree and not verifies_trees:
        raise ValueError(
            "ngramd cannot draft a tree under --speculative-ngram-max-bfs-breadth 1, with which "
            "SGLang verifies chains only. Leave out that flag, or the option tree."
        )
    return options
