"""Compute a namespace's scope, which keeps different tokenizers and cache salts apart."""

import hashlib
import json
from collections.abc import Mapping

from ngramd.shm.namespaces import SCOPE_DIGITS, SCOPE_MARK


def scope_namespace(namespace: str, vocabulary: Mapping[str, int]) -> str:
    """Return `namespace@digest`. `vocabulary` is a tokenizer's, with its added tokens."""
    return namespace + scope_of(vocabulary)


def scope_of(vocabulary: Mapping[str, int]) -> str:
    """Return the `@digest` of a vocabulary. This reads all of it, so reuse the result."""
    # Sorted, as a tokenizer lists its vocabulary in no fixed order. Keys may be bytes.
    entries = json.dumps(sorted(vocabulary.items()), default=bytes.hex)
    return _digest(entries.encode())


def salted_scope(scope: str, cache_salt: str | None) -> str:
    """Return a request's scope, given its tokenizer's `scope` and its salt, if it has one."""
    if cache_salt is None:
        return scope
    if not isinstance(cache_salt, str):
        raise TypeError(f"cache_salt must be a string, not {type(cache_salt).__name__}")
    # JSON can carry half of a surrogate pair, and the error for that would quote the salt.
    return _digest((scope + cache_salt).encode(errors="surrogatepass"))


def _digest(data: bytes) -> str:
    return SCOPE_MARK + hashlib.sha256(data).hexdigest()[:SCOPE_DIGITS]
