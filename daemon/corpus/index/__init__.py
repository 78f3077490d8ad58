"""The n-gram table, which counts the tokens that followed each context."""
