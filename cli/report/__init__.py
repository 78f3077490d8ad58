"""The HTML report of a replay or a tuning."""
