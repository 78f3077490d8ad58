"""The governor, which decides how many drafted tokens are worth verifying."""
