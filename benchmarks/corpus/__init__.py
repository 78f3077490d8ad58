"""The size and upkeep of a corpus, on one host and in a fleet."""
