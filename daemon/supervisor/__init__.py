"""Plain Python in the parent process: its children, corpus jobs, metrics and host limits."""
