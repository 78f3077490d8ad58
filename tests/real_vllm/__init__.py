"""The shims in real vLLM."""
