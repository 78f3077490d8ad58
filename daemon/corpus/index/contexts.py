"""Keep a window on a text's last tokens, and hash the contexts (n-grams) that end in it."""

from typing import Annotated, Final

import numpy as np

from ngramd.shm.limits import DRAFT_LEN_MAX, TOKEN_MIN
from ngramd.shm.native.arithmetic import MULTIPLIER, add_multiply
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import Int32Array, copy_words
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.native.token_buffer import GUARD_WORDS

# A level is a context of the last n tokens. Where a word takes many tokens, the long ones matter.
LEVEL_LENS: Final = (1, 2, 3, 4, 6, 8, 12, 16)
LEVELS: Final = len(LEVEL_LENS)

# The kinds of context that the scorer is told of. Changing them needs new weights.
SHORT_LEVELS: Final = 2  # Each of the first two levels is a kind.
LONGEST: Final = SHORT_LEVELS  # The two longest of the other levels that a table has.
LONG_KINDS: Final = 2
GAPPED: Final = LONGEST + LONG_KINDS  # The two tokens before the last.
AFTER_NEW_TOKEN: Final = GAPPED + 1  # Any token that had not occurred before.
RESPONSE_START: Final = GAPPED + 2  # All of a response so far, while that is short.
CONTEXT_NAMES: Final = (
    *("last_1", "last_2", "longest", "next_longest"),
    *("gapped", "after_new_token", "response_start"),
)
CONTEXTS: Final = len(CONTEXT_NAMES)

AFTER_NEW_TOKEN_HASH: Final = MULTIPLIER >> 2
GAPPED_LEN: Final = 3
START_LEN_MAX: Final = 6
CONTEXT_LEN_MAX: Final = max(START_LEN_MAX, *LEVEL_LENS)
MATCH_LEN_MAX: Final = 48
LEAD_LEN: Final = MATCH_LEN_MAX + GUARD_WORDS  # How many tokens a window holds before any push.
PUSHES_MAX: Final = DRAFT_LEN_MAX

_LENS: Final = np.array(LEVEL_LENS)
_MINUS_POWERS: Final = np.array(
    [-pow(MULTIPLIER, n, 1 << 64) % (1 << 64) for n in range(CONTEXT_LEN_MAX + 1)], np.uint64
)


@struct
class Window(Struct):
    tokens: Annotated[list[Int32], LEAD_LEN + PUSHES_MAX]
    # The rolling hash of each prefix. A context's hash is the difference of two.
    sums: Annotated[list[int], LEAD_LEN + PUSHES_MAX + 1]
    end: int


@inlined_kernel
def open_window(window: Window, tokens: Int32Array, end: int, lead_len: int) -> None:
    """Fill the window with the `lead_len` tokens before `end`, padded if the text is shorter."""
    known_len = min(lead_len, end)
    copy_words(tokens, end - known_len, window.tokens, LEAD_LEN - known_len, known_len)
    for back in range(known_len + 1, lead_len + 1):
        window.tokens[np.uint64(LEAD_LEN - back)] = TOKEN_MIN
    rolling = window.sums[LEAD_LEN - CONTEXT_LEN_MAX] = 0
    for index in range(LEAD_LEN - CONTEXT_LEN_MAX, LEAD_LEN):
        rolling = add_multiply(rolling, window.tokens[index] + 1, MULTIPLIER)
        window.sums[index + 1] = rolling
    window.end = LEAD_LEN


@kernel
def push(window: Window, token: int) -> None:
    end = np.uint64(window.end)
    window.tokens[end] = token
    window.end += 1
    window.sums[np.uint64(window.end)] = add_multiply(window.sums[end], token + 1, MULTIPLIER)


@kernel
def level_len(level: int) -> int:
    return int(_LENS[np.uint64(level)])


@kernel
def level_hash(window: Window, end: int, level: int) -> int:
    return _hash(window, end, level_len(level))


@kernel
def token_hash(token: int) -> int:
    """Return the hash of a one-token context, as `level_hash` would, without a window."""
    return add_multiply(token, 1, MULTIPLIER)


@kernel
def gapped_hash(window: Window, end: int) -> int:
    return add_multiply(_hash(window, end - 1, GAPPED_LEN - 1), MULTIPLIER >> 3, MULTIPLIER)


@kernel
def start_hash(window: Window, end: int, length: int) -> int:
    return add_multiply(_hash(window, end, length), MULTIPLIER >> 1, MULTIPLIER)


@kernel
def _hash(window: Window, end: int, length: int) -> int:
    earlier, weight = window.sums[np.uint64(end - length)], _MINUS_POWERS[np.uint64(length)]
    return add_multiply(window.sums[np.uint64(end)], add_multiply(earlier, 0, weight), 1)
