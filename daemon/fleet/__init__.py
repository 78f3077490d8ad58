"""Daemons that share one corpus, through a log that Valkey, Redis or Ray keeps."""
