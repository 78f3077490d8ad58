"""The adapters in real vLLM."""
