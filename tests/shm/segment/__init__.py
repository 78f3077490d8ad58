"""Who may open a segment, and its mailbox."""
