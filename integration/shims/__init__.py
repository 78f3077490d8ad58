"""The released paths to `integration.vllm`, which users' configs and installs name."""
