"""The drafters that ngramd is compared with."""
