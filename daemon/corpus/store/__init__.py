"""The ring of blocks that holds the corpus's responses. Start with `layout.py`.

A response travels through these files:

1. `storing.py` appends its tokens to a chain of blocks (`blocks.py`) after a header (`headers.py`),
   and charges each block to its tenant (`shares.py`).
2. `writer.py` counts those tokens into the n-gram table, which is how drafters find them.
3. `reading.py` copies it out in a `Batch` (`batch.py`), for a snapshot, the fleet or a listing.
4. `eviction.py` reaches it a lap later, and drops it, or moves it if it is to be kept.

Workers call that compiled code directly. Python calls it through `editing.py`, and `corpus.py` adds
the rules about what is forgotten or has expired.
"""
