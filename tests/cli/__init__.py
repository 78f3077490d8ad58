"""The command's settings and paths."""
