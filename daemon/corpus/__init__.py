"""The corpus: earlier responses, in one bounded memory that all workers share."""
