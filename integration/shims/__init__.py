"""Thin adapters from both generations of vLLM's plug-in interface to one shared core."""
