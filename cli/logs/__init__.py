"""Read logs in stages: files, records, exchanges, and tokenized requests. Start at traces.py."""
