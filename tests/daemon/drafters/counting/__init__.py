"""A trivial drafter, to show what a new one takes. It counts on from the last token."""
