"""The logger of vLLM's adapters."""

from typing import Final

from ngramd.shm.log import rate_limited_logger

logger: Final = rate_limited_logger("vllm.ngramd")  # Under vLLM's, to share its handler and level.
