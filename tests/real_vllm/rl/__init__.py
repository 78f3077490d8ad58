"""The recipes in docs/rl.md, and programs that run inside each framework."""
