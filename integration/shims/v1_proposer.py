from ngramd.integration.vllm.v1_proposer import VllmProposer

__all__ = ["VllmProposer"]
