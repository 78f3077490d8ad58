"""A daemon's shared-memory file: its name, mapping, locks, client slots and mailbox."""
