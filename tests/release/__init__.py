"""What each release promised."""
