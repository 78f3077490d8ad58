"""A model of the `suffix` speculator of vLLM 0.34 and 0.35, which gives its drafts on a CPU."""
