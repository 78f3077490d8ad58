from ngramd.integration.vllm.v2_config import NgramdConfig

__all__ = ["NgramdConfig"]
