from ngramd.integration.vllm.plugin import register

__all__ = ["register"]
