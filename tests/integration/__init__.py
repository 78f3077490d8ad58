"""What any engine needs."""
