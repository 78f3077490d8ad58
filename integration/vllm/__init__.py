"""Run ngramd in vLLM, with an adapter for each of its model runners, V1 and V2."""
