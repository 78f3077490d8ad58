from ngramd.integration.vllm.flags import engine_arguments

__all__ = ["engine_arguments"]
