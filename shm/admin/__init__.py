"""Start, inspect, command and stop a daemon, from outside it."""
