"""A client and its arguments."""
