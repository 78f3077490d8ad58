"""Compare drafters and their settings on a log, and estimate what each would gain."""
