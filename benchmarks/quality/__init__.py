"""Tokens per step on recorded traffic."""
