"""A worker process runs this compiled code: its loop, serving lanes, and keeping requests."""
