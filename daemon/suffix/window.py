"""The last tokens of a text, and hashes of the contexts that end in them."""

from typing import Annotated, Final

import numpy as np

from ngramd.daemon.arithmetic import MULTIPLIER, add_multiply
from ngramd.daemon.vectors import BLOCK_LEN
from ngramd.shm.layout import WORD_BYTES
from ngramd.shm.limits import DRAFT_LEN_MAX, TOKEN_MIN
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array, address_of
from ngramd.shm.structs import Int32, Struct, struct

# The length of each level's contexts. Changing these needs new weights.
CONTEXT_LENS: Final = (1, 2, 3, 4, 6, 12)
LEVELS: Final = len(CONTEXT_LENS)
CONTEXT_LEN_MAX: Final = CONTEXT_LENS[-1]
MATCH_LEN_MAX: Final = 48
LEAD_LEN: Final = MATCH_LEN_MAX + BLOCK_LEN  # What a window holds before any push.
PUSHES_MAX: Final = DRAFT_LEN_MAX

_LENS: Final = np.array(CONTEXT_LENS)
_MINUS_POWERS: Final = np.array(
    [-pow(MULTIPLIER, n, 1 << 64) % (1 << 64) for n in range(CONTEXT_LEN_MAX + 1)], np.uint64
)


@struct
class Window(Struct):
    tokens: Annotated[list[Int32], LEAD_LEN + PUSHES_MAX]
    # A running hash up to each end. A context's hash is the difference of two.
    sums: Annotated[list[int], LEAD_LEN + PUSHES_MAX + 1]
    end: int


@kernel
def open_window(window: Window, tokens: Int32Array, end: int, lead_len: int) -> None:
    """Start with the `lead_len` tokens before `end`, which may reach before the text's start."""
    for back in range(1, lead_len + 1):
        token = tokens[np.uint64(end - back)] if back <= end else TOKEN_MIN
        window.tokens[np.uint64(LEAD_LEN - back)] = token
    window.end = LEAD_LEN - CONTEXT_LEN_MAX
    window.sums[window.end] = 0
    for index in range(LEAD_LEN - CONTEXT_LEN_MAX, LEAD_LEN):
        push(window, window.tokens[index])


@kernel
def push(window: Window, token: int) -> None:
    end = max(window.end, 0)  # The compiler then knows that it needs no wrap-around.
    window.tokens[end] = token
    window.sums[end + 1] = add_multiply(window.sums[end], token + 1, MULTIPLIER)
    window.end = end + 1


@kernel
def context_len(level: int) -> int:
    return int(_LENS[level])


@kernel
def context_hash(window: Window, end: int, length: int) -> int:
    minus_earlier = add_multiply(window.sums[max(end - length, 0)], 0, _MINUS_POWERS[length])
    return add_multiply(window.sums[max(end, 0)], minus_earlier, 1)


@kernel
def start_hash(window: Window, end: int, length: int) -> int:
    """For a context that is all of a response so far."""
    return add_multiply(context_hash(window, end, length), MULTIPLIER >> 1, MULTIPLIER)


@kernel
def block_before(window: Window, distance: int) -> int:
    """The address of the block of tokens that ends `distance` before the window's end."""
    return int(address_of(window.tokens) + (window.end - distance - BLOCK_LEN) * WORD_BYTES)
