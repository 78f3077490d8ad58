"""A model of the `suffix` speculator of vLLM 0.34 to 0.36, which gives its drafts on a CPU."""
