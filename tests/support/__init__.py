"""Helpers and stand-ins."""
