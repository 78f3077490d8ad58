"""Track the passage that a response is copying, and where an edit broke off the last copy."""

from typing import Final

from ngramd.daemon.drafters.matching import VECTOR_LEN
from ngramd.daemon.drafters.suffix.sources import Sources, position_after, prefetch_around, token_at
from ngramd.shm.native.arithmetic import float32, magnitude
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.structs import Int32, Struct, struct

EDIT_LEN_MAX: Final = 64  # After this many tokens, a broken copy is dropped.
_COPY_LEN_MIN: Final = 3  # A shorter copy is not worth resuming.
_COPY_LEN_SURE: Final = 8  # When a copy this long breaks, it replaces any earlier broken copy.
_USUAL_SPAN: Final = 32  # `usual_len` averages over about this many tokens.


@struct
class Copy(Struct):
    position: int  # Where the next token to copy is, or 0 if there is no copy.
    source: Int32
    length: Int32


@struct
class CopyCursor(Struct):
    current: Copy
    broken: Copy
    usual_len: float  # A moving average of the `magnitude` of the current copy's length.
    edit_len: Int32  # Tokens since the break.
    aligned: int  # Where the broken copy would be if each token since had replaced one.


@kernel
def set_copy(copy: Copy, source: int, position: int, length: int) -> None:
    copy.source = source
    copy.position = position
    copy.length = length


@inlined_kernel
def prefetch_cursor(cursor: CopyCursor, sources: Sources) -> None:
    for copy in cursor.current, cursor.broken:
        if copy.position:
            prefetch_around(sources, copy.source, copy.position)
            prefetch_around(sources, copy.source, copy.position + VECTOR_LEN)


@kernel
def follow(cursor: CopyCursor, sources: Sources, token: int) -> None:
    """Move the cursor past the response's next token."""
    current = cursor.current
    is_copied = current.position and token_at(sources, current.source, current.position) == token
    move_on(cursor, sources, bool(is_copied))


@inlined_kernel
def move_on(cursor: CopyCursor, sources: Sources, is_copied: bool) -> None:
    """Move the cursor past one token, given whether that token continues the current copy."""
    current, broken = cursor.current, cursor.broken
    if is_copied:
        current.position = position_after(sources, current.source, current.position)
        current.length += 1
    else:
        needed = max(_COPY_LEN_MIN, min(broken.length, _COPY_LEN_SURE))
        if current.position and current.length >= needed:
            set_copy(broken, current.source, current.position, current.length)
            cursor.edit_len = 0
            cursor.aligned = current.position
        set_copy(current, 0, 0, 0)
    recent_len = magnitude(min(current.length, _USUAL_SPAN))
    cursor.usual_len += (recent_len - cursor.usual_len) / float32(_USUAL_SPAN)
    if cursor.edit_len == EDIT_LEN_MAX:
        set_copy(broken, 0, 0, 0)
    if broken.position:
        cursor.edit_len += 1
        cursor.aligned = cursor.aligned and position_after(sources, broken.source, cursor.aligned)
