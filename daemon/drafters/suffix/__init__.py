"""The `suffix` drafter predicts tokens from a request's history and its namespace's corpus."""
