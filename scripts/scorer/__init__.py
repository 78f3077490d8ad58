"""Fit the weights of the `suffix` drafter's scorer."""
