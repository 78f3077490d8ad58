"""Adapters from both generations of vLLM's hook for a proposer to the core."""
