"""Drafts beside those of vLLM's own drafters."""
