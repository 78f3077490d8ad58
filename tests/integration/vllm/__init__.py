"""Both adapters, under stand-in runners."""
