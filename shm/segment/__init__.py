"""The shared-memory file, as any process opens it: its mapping, locks, seats and mailbox."""
