"""The package, in new environments."""
