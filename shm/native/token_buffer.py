"""A growable run of tokens on the C heap."""

from typing import Final

from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import explicit_bzero, free, malloc, realloc
from ngramd.shm.native.memory import Span, copy_bytes
from ngramd.shm.native.structs import WORD_BYTES, Struct, struct

# Readable words before the first token and after the last, for vector loads that overhang.
GUARD_WORDS: Final = 16
_GUARD_BYTES: Final = GUARD_WORDS * WORD_BYTES
_HEADROOM_WORDS: Final = 128


@struct
class TokenBuffer(Struct):
    """An allocation, and the number of tokens in it. A zeroed struct is an empty buffer."""

    span: Span
    length: int


@kernel
def reserve(buffer: TokenBuffer, length: int) -> bool:
    """Make room for `length` tokens in all. If memory runs out, change nothing and return False."""
    return length <= buffer.span.size or _grow(buffer, length)


@kernel
def grown_size(length: int) -> int:
    return length + length // 8 + _HEADROOM_WORDS


@kernel
def _grow(buffer: TokenBuffer, length: int) -> bool:
    size = grown_size(length)
    allocation = buffer.span.address - _GUARD_BYTES if buffer.span.address else 0
    allocation = realloc(allocation, size * WORD_BYTES + 2 * _GUARD_BYTES)
    if allocation == 0:
        return False
    buffer.span.address = allocation + _GUARD_BYTES
    buffer.span.size = size
    return True


@kernel
def grow_and_wipe(buffer: TokenBuffer, length: int) -> bool:
    """Grow as `reserve` does, and leave no copy of the tokens on the heap."""
    size, used = grown_size(length), buffer.length
    allocation = malloc(size * WORD_BYTES + 2 * _GUARD_BYTES)
    if allocation == 0:
        return False
    copy_bytes(allocation + _GUARD_BYTES, buffer.span.address, used * WORD_BYTES)
    wipe_and_release(buffer)
    buffer.span.address, buffer.span.size, buffer.length = allocation + _GUARD_BYTES, size, used
    return True


@kernel
def wipe_and_release(buffer: TokenBuffer) -> None:
    """Zero the tokens, which a `free` would leave in this process's memory, and free them."""
    explicit_bzero(buffer.span.address, buffer.length * WORD_BYTES)
    release(buffer)


@kernel
def release(buffer: TokenBuffer) -> None:
    if buffer.span.address:
        free(buffer.span.address - _GUARD_BYTES)
    buffer.span.address = 0
    buffer.span.size = 0
    buffer.length = 0
