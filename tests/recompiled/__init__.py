"""Tests that compile much of ngramd again, as with bounds checks or a third drafter."""
