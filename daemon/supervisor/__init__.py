"""The daemon's parent process, in plain Python: its children, corpus jobs, metrics and log."""
