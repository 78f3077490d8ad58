"""Compiled code in each worker process: the loop, serving lanes, and keeping requests."""
