"""Both shims, under stand-in runners."""
