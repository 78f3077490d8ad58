"""Delete what is forgotten or has expired, from the command to the last copy."""
