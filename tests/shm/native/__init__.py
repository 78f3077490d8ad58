"""Primitives, vectors and the compile cache."""
