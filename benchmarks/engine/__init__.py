"""Tokens per second in real and simulated engines."""
