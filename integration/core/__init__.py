"""What the adapters of all engines share: their options, their daemon, and their requests."""
