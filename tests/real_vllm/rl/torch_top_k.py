"""A worker extension for vLLM 0.35, whose top-k kernel does not run on Triton's interpreter."""

from vllm.v1.sample.ops import topk_topp_sampler

topk_topp_sampler.HAS_TRITON = False


class Extension:
    """vLLM wants a class, though importing this module is all that is needed."""
