"""This trivial drafter shows what a new one needs. It counts up from the last token."""
