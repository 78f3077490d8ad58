"""The `suffix` drafter: our best guess, from a request's history and its namespace's corpus.

It drafts token by token. For each it gathers candidates, which are the tokens that have followed
contexts like the present one, and a small fitted network gives each a probability.
"""
