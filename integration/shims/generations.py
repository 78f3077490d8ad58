from ngramd.integration.vllm.generations import (
    Generation,
    UnsupportedVllmError,
    installed_generation,
)

__all__ = ["Generation", "UnsupportedVllmError", "installed_generation"]
