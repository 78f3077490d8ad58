"""A namespace's name, and the key that stands for it in the corpus.

An adapter builds a name as `engine/request@scope`, from the engine's namespace, the request's, and
a digest. The stem is the name without `@scope`, and the tenant is the stem's first part.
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

# The layout of `namespace_words`, which starts with the key.
KEY_WORDS: Final = 3
TENANT_WORD: Final = KEY_WORDS  # A hash of the tenant.
STEM_SIZE_WORD: Final = KEY_WORDS + 1  # In bytes.
NAME_SIZE_WORD: Final = KEY_WORDS + 2  # In bytes. The name itself follows.
NAMESPACE_WORDS_MAX: Final = NAME_SIZE_WORD + 1 + (NAMESPACE_BYTES_MAX + 3) // 4

_SCOPE: Final = re.compile(rf"{SCOPE_MARK}[0-9a-f]{{{SCOPE_DIGITS}}}\Z")


@struct
class Namespace(Struct):
    """A namespace as compiled code reads it: the result of `namespace_words`."""

    size: int  # In words. It is 0 for a request with no namespace.
    words: Annotated[list[Int32], NAMESPACE_WORDS_MAX]

    @classmethod
    def of(cls, namespace: str) -> "Namespace":
        words = namespace_words(namespace)
        return cls(len(words), words)


class NamespaceInfo(NamedTuple):
    """How much of one namespace the corpus holds."""

    namespace: str
    responses: int
    tokens: int
    bytes: int
    age_s: int  # The age of its oldest response.
    evictions: int  # How many of its responses were evicted for lack of room.
    pinned: bool


class Forgotten(NamedTuple):
    """The result of a forget command."""

    namespaces: list[str]
    related: list[str]  # Namespaces that were kept, but have the given name as one of their parts.
    nearest: list[str]  # Names with a similar spelling, if no namespace matched.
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
    """Encode a namespace as int32s: its key, its tenant's hash, two sizes, and its name."""
    name, stem = namespace.encode(), stem_of(namespace).encode()
    key = hashlib.blake2b(name, digest_size=4 * KEY_WORDS).digest()
    tenant = hashlib.blake2b(tenant_of(namespace).encode(), digest_size=4).digest()
    packed = key + tenant + packing.pack("<ii", len(stem), len(name)) + name + bytes(-len(name) % 4)
    return packing.unpack(f"<{len(packed) // 4}i", packed)
