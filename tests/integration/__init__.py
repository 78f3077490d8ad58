"""Test the code that all engines' adapters share."""
