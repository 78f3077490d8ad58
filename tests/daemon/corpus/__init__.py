"""The corpus, its blocks and its snapshots."""
