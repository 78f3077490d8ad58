"""All engines' adapters share this code for options, attaching and tracking requests."""
