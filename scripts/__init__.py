"""These scripts generate files that the project ships."""
