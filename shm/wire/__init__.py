"""What client and worker say to each other: the layout, lanes, doorbells and records."""
