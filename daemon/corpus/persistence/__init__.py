"""The state folder and its snapshot, which carry the corpus across restarts."""
