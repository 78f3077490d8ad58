"""Rings, records, barriers and the wire version."""
