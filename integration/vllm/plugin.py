"""The `vllm.general_plugins` entry point. Every vLLM process calls it, so it imports little."""

from ngramd.integration.vllm.generations import (
    METHOD,
    Generation,
    UnsupportedVllmError,
    installed_generation,
)


def register() -> None:
    try:
        if installed_generation() is not Generation.V2:
            return
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except (UnsupportedVllmError, ImportError):  # A vLLM without the hook must start as ever.
        return
    register_speculative_method(METHOD, "ngramd.integration.shims.v2_config.NgramdConfig")
