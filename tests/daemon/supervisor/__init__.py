"""Starting, status, metrics and logs."""
