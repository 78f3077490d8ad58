"""A namespace's name, and the key that stands for it in the corpus.

An engine's adapter spells a name as `engine/request@scope`. The part before the scope is its stem, and
the stem's first part is its tenant.
"""

import functools
import hashlib
import re
import struct as packing
from typing import Annotated, Final, NamedTuple

from ngramd.shm.native.structs import Int32, Struct, struct

NAMESPACE_BYTES_MAX: Final = 255
NESTING: Final = "/"
SCOPE_MARK: Final = "@"
SCOPE_DIGITS: Final = 16

# Where things lie in `namespace_words`, after the key.
KEY_WORDS: Final = 3
TENANT_WORD: Final = KEY_WORDS  # A hash of its tenant.
STEM_SIZE_WORD: Final = KEY_WORDS + 1  # In bytes.
NAME_SIZE_WORD: Final = KEY_WORDS + 2  # Likewise. The name follows.
NAMESPACE_WORDS_MAX: Final = NAME_SIZE_WORD + 1 + (NAMESPACE_BYTES_MAX + 3) // 4

_SCOPE: Final = re.compile(rf"{SCOPE_MARK}[0-9a-f]{{{SCOPE_DIGITS}}}\Z")


@struct
class Namespace(Struct):
    """For compiled code. See `namespace_words`."""

    size: int  # 0 for a request that has none.
    words: Annotated[list[Int32], NAMESPACE_WORDS_MAX]

    @classmethod
    def of(cls, namespace: str) -> "Namespace":
        words = namespace_words(namespace)
        return cls(len(words), words)


class Holding(NamedTuple):
    """What a corpus holds of a namespace."""

    namespace: str
    responses: int
    tokens: int
    bytes: int
    age_s: int  # Of its oldest response.
    evictions: int  # Of its responses, for lack of room.
    pinned: bool


class Forgotten(NamedTuple):
    """What came of a forget."""

    namespaces: list[str]
    related: list[str]  # These are left, and have the name as a part of theirs.
    nearest: list[str]  # If there were none.
    warnings: list[str]


def check_namespace(namespace: object, what: str = "a namespace") -> None:
    if not isinstance(namespace, str):
        raise TypeError(f"{what} must be a string, not {type(namespace).__name__}")
    try:
        size = len(namespace.encode())
    except UnicodeEncodeError:
        raise ValueError(f"{what} cannot hold half of a surrogate pair") from None
    if not 1 <= size <= NAMESPACE_BYTES_MAX:
        raise ValueError(f"{what} must have 1 to {NAMESPACE_BYTES_MAX} bytes in UTF-8, not {size}")


def stem_of(namespace: str) -> str:
    return _SCOPE.sub("", namespace)


def tenant_of(namespace: str) -> str:
    return stem_of(namespace).removeprefix(NESTING).partition(NESTING)[0]


@functools.lru_cache(maxsize=1024)
def namespace_words(namespace: str) -> tuple[int, ...]:
    """As int32s."""
    name, stem = namespace.encode(), stem_of(namespace).encode()
    key = hashlib.blake2b(name, digest_size=4 * KEY_WORDS).digest()
    tenant = hashlib.blake2b(tenant_of(namespace).encode(), digest_size=4).digest()
    packed = key + tenant + packing.pack("<ii", len(stem), len(name)) + name + bytes(-len(name) % 4)
    return packing.unpack(f"<{len(packed) // 4}i", packed)
