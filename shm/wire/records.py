"""Write and read the records that travel in a lane as int32 words.

A record's first word is its header: its size in words, header included, and its kind. A reader
trusts nothing, and returns False for what no writer could have written.
"""

from typing import Annotated, Final

import numpy as np

from ngramd.shm import namespaces
from ngramd.shm.limits import DRAFT_LEN_MAX, HISTORY_LEN_MAX, REQUESTS_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array, words
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.native.token_buffer import TokenBuffer
from ngramd.shm.options import DRAFTERS, PROBABILITY_SCALE, DraftOptions, options_of
from ngramd.shm.wire.lane import Port, peek, put, put_all, take

MALFORMED: Final = 0
# Records to the worker. The second word is a request's slot, and the comments list the rest.
OPEN: Final = 1  # the three lengths of an `Opening`, is_blocking, `encode_options`...
APPEND: Final = 2  # tokens...
ASK: Final = 3  # step, row, draft budget (see `pack_budget`), tokens...
FINISH: Final = 4
COMPLETE: Final = 12  # As FINISH, and the worker has been sent the whole response.
PREPEND: Final = 9  # tokens..., which go just before those already sent
HURRIED_ASK: Final = 10  # As ASK, but for a cheaper draft. See `client/pacing.py`.
# Records to the client, one per ASK. The second and third words are the ASK's step and row.
DRAFT: Final = 5  # tokens...
SCORED_DRAFT: Final = 6  # tokens..., confidences... (two to a word, the first lowest)
LOST: Final = 7  # The worker had no memory for the history.
RESEND: Final = 8  # The worker has memory now, so the client should open the request again.
TREE_DRAFT: Final = 11  # As SCORED_DRAFT, and then each token's parent plus 1 (four to a word)

# The sizes of records, without their variable parts.
OPEN_WORDS: Final = 6
APPEND_WORDS: Final = 2  # Also for PREPEND.
ASK_WORDS: Final = 5
FINISH_WORDS: Final = 2  # Also for COMPLETE.
REPLY_WORDS: Final = 3

FIRST_SHADOW_ROW: Final = REQUESTS_MAX  # Rows from here on are shadow mode's. Nobody awaits them.
LEFTOVER_SLOT: Final = REQUESTS_MAX  # For a response that is sent after its request has ended.
# A response's id and time each travel as two halves.
HALF_BITS: Final = 30
HALF_MASK: Final = (1 << HALF_BITS) - 1
ID_MASK: Final = (1 << 2 * HALF_BITS) - 1
TIME_MS_MAX: Final = (1 << 50) - 1
OPTIONS_MAX: Final = 8  # Per drafter.
CONFIDENCE_BITS: Final = 16
CONFIDENCE_SCALE: Final = (1 << CONFIDENCE_BITS) - 1  # A token's confidence of 1, in a reply.
CONFIDENCE_MIN_SCALE: Final = 1 << 10  # A minimum confidence of 1, in an ASK.
K_BITS: Final = 16
STEP_MASK: Final = 0x7FFFFFFF
# Each party publishes after this many records, so that the two work on a large step at once.
RECORDS_PER_PUBLISH: Final = 16

_KIND_BITS: Final = 8
_OPTIONS_WORDS: Final = 3 + OPTIONS_MAX  # The encoded options that every request has.
_IDENTITY_WORDS: Final = 4  # A response's id and time.
_DRAFTER_NUMBERS: Final = {name: number for number, name in enumerate(DRAFTERS)}
_OPTIONS: Final = {name: options_of(name) for name in DRAFTERS}
_TAKES_CHUNKS: Final = np.array([traits.takes_chunks for traits in DRAFTERS.values()])


@struct
class Opening(Struct):
    """The worker reads an OPEN record into this."""

    history_len: int  # How many tokens are about to be sent.
    prompt_len: int  # It includes the prediction, which lies before the prompt.
    missing_len: int  # APPENDs start here, and the tokens before follow in PREPENDs.
    is_blocking: bool  # The client would rather wait than have a draft from a partial index.
    has_prediction: bool
    drafter: int
    options: Annotated[list[Int32], OPTIONS_MAX]
    has_base: bool
    base_key: Annotated[list[Int32], namespaces.KEY_WORDS]
    response_id: int  # This and `began_ms` are sent only with a namespace.
    began_ms: int
    namespace: namespaces.Namespace


@struct
class Reply(Struct):
    """The worker builds its answer to an ASK in this."""

    kind: int
    step: int
    row: int
    length: int
    tokens: Annotated[list[Int32], DRAFT_LEN_MAX]
    confidences: Annotated[list[Int32], DRAFT_LEN_MAX]  # Out of CONFIDENCE_SCALE.
    parents: Annotated[list[Int32], DRAFT_LEN_MAX]  # Earlier draft positions, or -1.


@struct
class Received(Struct):
    """The client reads a reply into this. The draft stays in the ring until the next `publish`."""

    kind: int
    step: int
    row: int
    length: int
    start: int  # The position of the draft's tokens in the ring.


def encode_options(options: DraftOptions, response_id: int = 0, began_ms: int = 0) -> list[int]:
    """Return the words with which an OPEN ends, in the order in which `take_open` reads them."""
    own = [one.kind.encode(getattr(options, n)) for n, one in _OPTIONS[options.drafter].items()]
    encoded = [_DRAFTER_NUMBERS[options.drafter], int(bool(options.prediction)), *own]
    encoded += [0] * (OPTIONS_MAX - len(own))
    base = options.base_namespace
    encoded += [1, *namespaces.namespace_words(base)[: namespaces.KEY_WORDS]] if base else [0]
    if options.namespace:
        encoded += divmod(response_id & ID_MASK, 1 << HALF_BITS) + divmod(began_ms, 1 << HALF_BITS)
        encoded += namespaces.namespace_words(options.namespace)
    return encoded


@kernel
def namespace_start(encoded_options: TokenBuffer) -> int:
    """Return the index at which the namespace starts, in encoded options that have one."""
    has_base = words(encoded_options.span)[_OPTIONS_WORDS - 1]
    return int(_OPTIONS_WORDS + namespaces.KEY_WORDS * has_base + _IDENTITY_WORDS)


def _find_option_bounds() -> Int32Array:
    """Return the lowest and the highest valid word, indexed by [drafter, option]."""
    bounds = np.zeros((len(DRAFTERS), OPTIONS_MAX, 2), np.int32)
    for drafter, own in enumerate(_OPTIONS.values()):
        for number, option in enumerate(own.values()):
            bounds[drafter, number] = option.kind.words[0], option.kind.words[-1]
    return bounds


_OPTION_BOUNDS: Final = _find_option_bounds()


@kernel
def put_header(port: Port, kind: int, size: int) -> None:
    put(port, size << _KIND_BITS | kind)


@kernel
def take_header(port: Port) -> tuple[int, int]:
    """Return a record's kind and size. The kind is MALFORMED unless all of it was published."""
    available = port.read_limit - port.read
    header = take(port)
    size = header >> _KIND_BITS
    kind = header & ((1 << _KIND_BITS) - 1)
    return (kind if 2 <= size <= available else MALFORMED), size


@kernel
def take_slot(port: Port) -> tuple[int, int, int]:
    """Read the kind, size and slot that begin each record to a worker."""
    kind, size = take_header(port)
    slot = take(port)
    is_size_valid = kind not in (FINISH, COMPLETE) or size == FINISH_WORDS
    return (kind if 0 <= slot <= LEFTOVER_SLOT and is_size_valid else MALFORMED), size, slot


@kernel
def peek_record(port: Port, position: int) -> tuple[int, int]:
    """Return the size and slot of an unread record. Only the slot's range is guaranteed."""
    return peek(port, position) >> _KIND_BITS, peek(port, position + 1) & (REQUESTS_MAX - 1)


@kernel
def put_tokens(
    port: Port, kind: int, slot: int, history: TokenBuffer, start: int, count: int
) -> None:
    """Write an APPEND or a PREPEND."""
    put_header(port, kind, APPEND_WORDS + count)
    put(port, slot)
    put_all(port, words(history.span), start, count)


@kernel
def put_finish(port: Port, kind: int, slot: int) -> None:
    """Write a FINISH or a COMPLETE."""
    put_header(port, kind, FINISH_WORDS)
    put(port, slot)


@kernel
def put_open(
    port: Port, slot: int, lengths: tuple[int, int, int], is_blocking: bool, encoded: TokenBuffer
) -> None:
    """Write an OPEN. `lengths` are the first three fields of an `Opening`."""
    put_header(port, OPEN, OPEN_WORDS + encoded.length)
    put(port, slot)
    for length in lengths:
        put(port, length)
    put(port, int(is_blocking))
    put_all(port, words(encoded.span), 0, encoded.length)


@kernel
def take_open(port: Port, size: int, opening: Opening) -> bool:
    opening.history_len = take(port)
    opening.prompt_len = take(port)
    opening.missing_len = take(port)
    opening.is_blocking = take(port) != 0
    opening.drafter = take(port)
    opening.has_prediction = take(port) != 0
    if not 0 <= opening.prompt_len <= opening.history_len <= HISTORY_LEN_MAX:
        return False
    if not 0 <= opening.drafter < len(_OPTION_BOUNDS):
        return False
    if not 0 <= opening.missing_len <= opening.history_len * _TAKES_CHUNKS[opening.drafter]:
        return False
    for number in range(OPTIONS_MAX):
        word = opening.options[number] = take(port)
        bounds = _OPTION_BOUNDS[opening.drafter, number]
        if not bounds[0] <= word <= bounds[1]:
            return False
    opening.has_base = take(port) != 0
    for index in range(namespaces.KEY_WORDS * opening.has_base):
        opening.base_key[index] = take(port)
    rest = size - OPEN_WORDS - _OPTIONS_WORDS - namespaces.KEY_WORDS * opening.has_base
    opening.namespace.size = 0
    return rest == 0 or _take_namespace(port, rest - _IDENTITY_WORDS, opening)


@kernel
def _take_namespace(port: Port, namespace_size: int, opening: Opening) -> bool:
    namespace = opening.namespace
    if not namespaces.NAME_SIZE_WORD + 1 < namespace_size <= len(namespace.words):
        return False
    opening.response_id = (take(port) << HALF_BITS | take(port) & HALF_MASK) & ID_MASK
    opening.began_ms = (take(port) << HALF_BITS | take(port) & HALF_MASK) & TIME_MS_MAX
    namespace.size = namespace_size
    for index in range(namespace_size):
        namespace.words[index] = take(port)
    name_bytes = namespace.words[namespaces.NAME_SIZE_WORD]
    is_whole = namespace_size == namespaces.NAME_SIZE_WORD + 1 + (name_bytes + 3) // 4
    is_name_valid = is_whole and name_bytes <= namespaces.NAMESPACE_BYTES_MAX
    return is_name_valid and opening.missing_len <= opening.prompt_len


@kernel
def pack_budget(k: int, confidence_min: int) -> int:
    """Encode a draft budget: at most `k` tokens, and their least cumulative probability."""
    return confidence_min << K_BITS | k


@kernel
def put_ask(
    port: Port,
    kind: int,
    slot: int,
    step: int,
    row: int,
    budget: int,
    history: TokenBuffer,
    start: int,
) -> None:
    """Write an ASK or a HURRIED_ASK that carries the history from `start` on."""
    put_header(port, kind, ASK_WORDS + history.length - start)
    put(port, slot)
    put(port, step & STEP_MASK)
    put(port, row)
    put(port, budget)
    put_all(port, words(history.span), start, history.length - start)


@struct
class Ask(Struct):
    """The worker reads an ASK record, all but its tokens, into this."""

    step: int
    row: int
    k: int
    min_confidence: int  # Out of PROBABILITY_SCALE.


@kernel
def take_ask(port: Port, size: int, ask: Ask) -> bool:
    ask.step, ask.row, budget = take(port), take(port), take(port)
    ask.k, confidence_min = budget & (1 << K_BITS) - 1, budget >> K_BITS
    ask.min_confidence = confidence_min * (PROBABILITY_SCALE // CONFIDENCE_MIN_SCALE)
    is_budget_valid = ask.k <= DRAFT_LEN_MAX and 0 <= confidence_min <= CONFIDENCE_MIN_SCALE
    return size >= ASK_WORDS and is_budget_valid


@kernel
def reply_words(kind: int, length: int) -> int:
    confidence_words = (length + 1) // 2 if kind in (SCORED_DRAFT, TREE_DRAFT) else 0
    parent_words = (length + 3) // 4 if kind == TREE_DRAFT else 0
    return REPLY_WORDS + length + confidence_words + parent_words


@kernel
def put_reply(port: Port, reply: Reply) -> None:
    kind, length = reply.kind, reply.length
    put_header(port, kind, reply_words(kind, length))
    put(port, reply.step)
    put(port, reply.row)
    put_all(port, reply.tokens, 0, length)
    for index in range(0, length if kind in (SCORED_DRAFT, TREE_DRAFT) else 0, 2):
        put(port, reply.confidences[index] | reply.confidences[index + 1] << CONFIDENCE_BITS)
    for first in range(0, length if kind == TREE_DRAFT else 0, 4):
        word = 0
        for index in range(first, min(first + 4, length)):
            word |= reply.parents[index] + 1 << 8 * (index & 3)
        put(port, word)


@kernel
def take_reply(port: Port, reply: Received) -> bool:
    reply.kind, size = take_header(port)
    reply.step, reply.row = take(port), take(port)
    reply.start, reply.length = port.read, size - REPLY_WORDS
    port.read += reply.length
    if reply.kind == SCORED_DRAFT:
        reply.length = 2 * reply.length // 3
    elif reply.kind == TREE_DRAFT:
        reply.length = 4 * reply.length // 7
    elif not DRAFT <= reply.kind <= RESEND:
        return False
    return 0 <= reply.length <= DRAFT_LEN_MAX and size == reply_words(reply.kind, reply.length)


@kernel
def received_token(port: Port, reply: Received, index: int) -> int:
    return peek(port, reply.start + index)


@kernel
def received_confidence(port: Port, reply: Received, index: int) -> int:
    pair = peek(port, reply.start + reply.length + (index >> 1))
    return pair >> CONFIDENCE_BITS * (index & 1) & CONFIDENCE_SCALE


@kernel
def received_parent(port: Port, reply: Received, index: int) -> int:
    """Return a node's parent, or -1. The caller must check that it is an earlier position."""
    word = peek(port, reply.start + reply.length + (reply.length + 1) // 2 + (index >> 2))
    return (word >> 8 * (index & 3) & 0xFF) - 1
