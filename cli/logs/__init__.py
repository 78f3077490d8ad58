"""Read logs: from files to records, and from records to the exchanges that they hold."""
