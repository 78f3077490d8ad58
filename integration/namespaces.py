"""Tie a namespace to a tokenizer, since the same ids mean other text under another one."""

import hashlib
import json
from collections.abc import Mapping

from ngramd.shm.namespaces import SCOPE_DIGITS, SCOPE_MARK


def scope_namespace(namespace: str, vocabulary: Mapping[str, int]) -> str:
    """Return `namespace@digest`. `vocabulary` is a tokenizer's, with its added tokens."""
    return namespace + scope_of(vocabulary)


def scope_of(vocabulary: Mapping[str, int]) -> str:
    """What `scope_namespace` appends. It reads the whole vocabulary, so keep it for many names."""
    # Sorted, as a tokenizer lists its vocabulary in no fixed order. Keys may be bytes.
    entries = json.dumps(sorted(vocabulary.items()), default=bytes.hex)
    return SCOPE_MARK + hashlib.sha256(entries.encode()).hexdigest()[:SCOPE_DIGITS]
