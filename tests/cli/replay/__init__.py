"""Logs, replay, tune and the report."""
