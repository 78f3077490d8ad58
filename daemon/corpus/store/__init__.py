"""The ring of blocks that holds the responses: writing, reading, eviction and fair shares."""
