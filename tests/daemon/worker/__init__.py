"""A worker's memory and its waiting."""
