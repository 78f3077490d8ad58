"""These tests need a GPU."""
