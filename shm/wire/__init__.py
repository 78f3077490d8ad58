"""The protocol between clients and workers: the segment's layout, lanes, doorbells and records."""
