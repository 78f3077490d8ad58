"""The supervisor and its workers. Run them with `ngramd start`; nothing here is public."""
