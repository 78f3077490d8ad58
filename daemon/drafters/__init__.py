"""Drafters turn a history into a draft. Each has a folder, and all share one interface."""
