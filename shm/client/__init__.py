"""The client: a Python class over compiled calls that do all the work of a step."""
