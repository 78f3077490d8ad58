"""An engine's connection: `Client`, whose calls are queued for the one owner of its state."""
