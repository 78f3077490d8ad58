"""Models of the protocol, for spin."""
