"""Starting and stopping daemons."""
