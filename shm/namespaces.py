"""A namespace's name, and the key that stands for it in the corpus."""

import functools
import hashlib
import struct as packing
from typing import Annotated, Final

from ngramd.shm.native.structs import Int32, Struct, struct

NAMESPACE_BYTES_MAX: Final = 255
KEY_WORDS: Final = 3
NAMESPACE_WORDS_MAX: Final = KEY_WORDS + 1 + (NAMESPACE_BYTES_MAX + 3) // 4


@struct
class Namespace(Struct):
    """For compiled code. See `namespace_words`."""

    size: int  # 0 for a request that has none.
    words: Annotated[list[Int32], NAMESPACE_WORDS_MAX]

    @classmethod
    def of(cls, namespace: str) -> "Namespace":
        words = namespace_words(namespace)
        return cls(len(words), words)


def check_namespace(namespace: object) -> None:
    if not isinstance(namespace, str):
        raise TypeError(f"a namespace must be a string, not {type(namespace).__name__}")
    try:
        size = len(namespace.encode())
    except UnicodeEncodeError:
        raise ValueError("a namespace cannot hold half of a surrogate pair") from None
    if not 1 <= size <= NAMESPACE_BYTES_MAX:
        raise ValueError(
            f"a namespace must have 1 to {NAMESPACE_BYTES_MAX} bytes in UTF-8, not {size}"
        )


@functools.lru_cache(maxsize=1024)
def namespace_words(namespace: str) -> tuple[int, ...]:
    """As int32s: the key, the name's length in bytes, and the name."""
    name = namespace.encode()
    key = hashlib.blake2b(name, digest_size=4 * KEY_WORDS).digest()
    packed = key + packing.pack("<i", len(name)) + name + bytes(-len(name) % 4)
    return packing.unpack(f"<{len(packed) // 4}i", packed)
