from ngramd.integration.vllm.v2_speculator import NgramdSpeculator

__all__ = ["NgramdSpeculator"]
