"""Find out which model runner's hook the installed vLLM has. This imports nothing of vLLM."""

import enum
import importlib.util
import re
from pathlib import Path
from typing import Final

METHOD: Final = "ngramd"
V1_CLASS: Final = "ngramd.integration.VllmProposer"


class Generation(enum.Enum):
    """Each value is the file that has the hook, since a development build can have any version."""

    V2 = "v1/worker/gpu/spec_decode/speculator_config.py"  # vLLM 0.34 and later.
    V1 = "v1/spec_decode/custom_class_proposer.py"  # vLLM 0.22 to 0.33.


_FIRST_VERSIONS: Final = {Generation.V2: (0, 34), Generation.V1: (0, 22)}


class UnsupportedVllmError(RuntimeError):
    """ngramd cannot work with this vLLM or its configuration. The message names the fix."""


def parse_version(text: str) -> Generation:
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})", text)
    version = (int(match[1]), int(match[2])) if match else (0, 0)
    for generation, first in _FIRST_VERSIONS.items():
        if version >= first:
            return generation
    raise ValueError(f"{text[:40]!a} is not a version of vLLM from 0.22 on, such as 0.35")


def installed_generation() -> Generation:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise UnsupportedVllmError(
            "vLLM is not installed here. Install ngramd into the environment that runs vLLM, "
            "or give its version with --vllm."
        )
    for generation in Generation:
        if Path(spec.origin).parent.joinpath(generation.value).exists():
            return generation
    raise UnsupportedVllmError(
        "this vLLM has no hook for an outside proposer that ngramd knows. Install vLLM 0.22 or "
        "later; if it is newer than that, upgrade ngramd."
    )
