"""An engine's connection to the daemon. Start reading at `client.py`, and then `state.py`."""
