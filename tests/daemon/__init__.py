"""A whole daemon, under faults and upgrades."""
