"""Each drafter's drafts."""
