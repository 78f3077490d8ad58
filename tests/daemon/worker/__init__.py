"""Test a worker's memory and its waiting."""
