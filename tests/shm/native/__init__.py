"""Vectors, and the compile cache."""
