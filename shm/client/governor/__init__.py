"""The governor, which trims drafts to the tokens that are worth verifying."""
