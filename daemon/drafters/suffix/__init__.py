"""The `suffix` drafter: our best guess, from a request's history and its namespace's corpus."""
