"""Decode recorded traffic speculatively, with the recorded responses in place of a model."""
