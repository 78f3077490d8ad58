"""The `ngram` drafter is vLLM's prompt lookup, at a cost that does not grow with the history."""
