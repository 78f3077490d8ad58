"""The `ngram` drafter: vLLM's prompt lookup, at a cost that does not grow with the history.

An n-gram is named by its end: the position just past its last token.
"""
