"""Test each drafter's drafts."""
