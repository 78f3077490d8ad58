"""Tests that compile the daemon again: with bounds checks, and with a third drafter."""
