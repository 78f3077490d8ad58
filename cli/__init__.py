"""The `ngramd` command. Its flags are public; its Python is not."""
