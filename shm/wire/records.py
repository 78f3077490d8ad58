"""The records that travel in a lane as int32 words, each with its writer and its reader.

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
# To the worker. The second word is a slot.
OPEN: Final = 1  # The lengths of an `Opening`, is_blocking, terms... (see `encode_options`)
APPEND: Final = 2  # tokens...
ASK: Final = 3  # step, row, wish (see `pack_budget`), tokens...
FINISH: Final = 4
COMPLETE: Final = 12  # As FINISH, for a response of which the worker has had all.
PREPEND: Final = 9  # tokens..., which go just before those that have come
HURRIED_ASK: Final = 10  # As ASK.
# To the client, one for each ASK. The second and third words are its step and row.
DRAFT: Final = 5  # tokens...
SCORED_DRAFT: Final = 6  # tokens..., confidences... (two to a word, the first lowest)
LOST: Final = 7  # The worker had no room for the history,
RESEND: Final = 8  # and has made room now.
TREE_DRAFT: Final = 11  # As SCORED_DRAFT, and then each token's parent plus 1 (four to a word)

# Sizes without the parts that vary.
OPEN_WORDS: Final = 6
APPEND_WORDS: Final = 2  # And PREPEND.
ASK_WORDS: Final = 5
FINISH_WORDS: Final = 2  # And COMPLETE.
REPLY_WORDS: Final = 3

LEFTOVER_SLOT: Final = REQUESTS_MAX  # For a response that is sent after its request has ended.
# A response's id and time each travel as two halves.
HALF_BITS: Final = 30
HALF_MASK: Final = (1 << HALF_BITS) - 1
ID_MASK: Final = (1 << 2 * HALF_BITS) - 1
TIME_MS_MAX: Final = (1 << 50) - 1
OPTIONS_MAX: Final = 8  # For one drafter.
CONFIDENCE_BITS: Final = 16
CONFIDENCE_SCALE: Final = (1 << CONFIDENCE_BITS) - 1  # Stands for certainty.
CONFIDENCE_MIN_SCALE: Final = 1 << 10  # Stands for certainty too.
K_BITS: Final = 16
STEP_MASK: Final = 0x7FFFFFFF
# Each party publishes after this many records, so that the two work on a large step at once.
RECORDS_PER_PUBLISH: Final = 16

_KIND_BITS: Final = 8
_OPTIONS_WORDS: Final = 3 + OPTIONS_MAX  # Those that every request has.
_IDENTITY_WORDS: Final = 4
_DRAFTER_NUMBERS: Final = {name: number for number, name in enumerate(DRAFTERS)}
_OPTIONS: Final = {name: options_of(name) for name in DRAFTERS}
_TAKES_CHUNKS: Final = np.array([traits.takes_chunks for traits in DRAFTERS.values()])


@struct
class Opening(Struct):
    """An OPEN, as read."""

    history_len: int  # So much is about to come.
    prompt_len: int  # With the prediction, which lies before the prompt.
    missing_len: int  # APPENDs start here, and what lies before follows in PREPENDs.
    is_blocking: bool  # Its client would rather wait than have a draft from half an index.
    has_prediction: bool
    drafter: int
    options: Annotated[list[Int32], OPTIONS_MAX]
    has_base: bool
    base_key: Annotated[list[Int32], namespaces.KEY_WORDS]
    response_id: int  # This and the next are there only with a namespace.
    began_ms: int
    namespace: namespaces.Namespace


@struct
class Reply(Struct):
    """The answer to an ASK, to be written."""

    kind: int
    step: int
    row: int
    length: int
    tokens: Annotated[list[Int32], DRAFT_LEN_MAX]
    confidences: Annotated[list[Int32], DRAFT_LEN_MAX]  # Out of CONFIDENCE_SCALE.
    parents: Annotated[list[Int32], DRAFT_LEN_MAX]  # Earlier places, or -1.


@struct
class Received(Struct):
    """A reply, as read. Its draft stays in the ring, which is good until the next `publish`."""

    kind: int
    step: int
    row: int
    length: int
    start: int  # The ring's position of its tokens.


def encode_options(options: DraftOptions, response_id: int = 0, began_ms: int = 0) -> list[int]:
    """The drafter's number, whether there is a prediction, its options, and whether it has a base.

    Any base's key follows. Then, with a namespace, come the response's id and time, and that.
    """
    own = [one.kind.encode(getattr(options, n)) for n, one in _OPTIONS[options.drafter].items()]
    encoded_options = [_DRAFTER_NUMBERS[options.drafter], int(bool(options.prediction)), *own]
    encoded_options += [0] * (OPTIONS_MAX - len(own))
    base = options.base_namespace
    encoded_options += (
        [1, *namespaces.namespace_words(base)[: namespaces.KEY_WORDS]] if base else [0]
    )
    if options.namespace:
        encoded_options += divmod(response_id & ID_MASK, 1 << HALF_BITS) + divmod(
            began_ms, 1 << HALF_BITS
        )
        encoded_options += namespaces.namespace_words(options.namespace)
    return encoded_options


@kernel
def namespace_start(encoded_options: TokenBuffer) -> int:
    """In terms that have a namespace."""
    return int(
        _OPTIONS_WORDS
        + namespaces.KEY_WORDS * words(encoded_options.span)[_OPTIONS_WORDS - 1]
        + _IDENTITY_WORDS
    )


def _find_option_bounds() -> Int32Array:
    """[drafter, option]: the lowest and the highest word."""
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
    """For a worker: the next record's kind, size and slot. Only OPEN and the asks have more."""
    kind, size = take_header(port)
    slot = take(port)
    is_sound = 0 <= slot <= LEFTOVER_SLOT and (
        kind not in (FINISH, COMPLETE) or size == FINISH_WORDS
    )
    return (kind if is_sound else MALFORMED), size, slot


@kernel
def glance(port: Port, position: int) -> tuple[int, int]:
    """For a worker: the size and slot of a record to come, unchecked but for the slot's range."""
    return peek(port, position) >> _KIND_BITS, peek(port, position + 1) & (REQUESTS_MAX - 1)


@kernel
def put_tokens(
    port: Port, kind: int, slot: int, history: TokenBuffer, start: int, count: int
) -> None:
    """An APPEND or a PREPEND."""
    put_header(port, kind, APPEND_WORDS + count)
    put(port, slot)
    put_all(port, words(history.span), start, count)


@kernel
def put_finish(port: Port, kind: int, slot: int) -> None:
    """A FINISH or a COMPLETE."""
    put_header(port, kind, FINISH_WORDS)
    put(port, slot)


@kernel
def put_open(
    port: Port,
    slot: int,
    lengths: tuple[int, int, int],
    is_blocking: bool,
    encoded_options: TokenBuffer,
) -> None:
    """`lengths` are the first three of an `Opening`."""
    put_header(port, OPEN, OPEN_WORDS + encoded_options.length)
    put(port, slot)
    for length in lengths:
        put(port, length)
    put(port, int(is_blocking))
    put_all(port, words(encoded_options.span), 0, encoded_options.length)


@kernel
def take_open(port: Port, size: int, opening: Opening) -> bool:
    opening.history_len, opening.prompt_len, opening.missing_len = (
        take(port),
        take(port),
        take(port),
    )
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
    return rest == 0 or _take_sharing(port, rest - _IDENTITY_WORDS, opening)


@kernel
def _take_sharing(port: Port, namespace_size: int, opening: Opening) -> bool:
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
    return (
        is_whole
        and name_bytes <= namespaces.NAMESPACE_BYTES_MAX
        and opening.missing_len <= opening.prompt_len
    )


@kernel
def pack_budget(k: int, confidence_min: int) -> int:
    """The client wants up to `k` tokens, while their running confidence is `confidence_min` or more."""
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
    """An ASK or a HURRIED_ASK. It carries the history from `start` on."""
    put_header(port, kind, ASK_WORDS + history.length - start)
    put(port, slot)
    put(port, step & STEP_MASK)
    put(port, row)
    put(port, budget)
    put_all(port, words(history.span), start, history.length - start)


@struct
class Ask(Struct):
    """An ASK, as read up to its tokens."""

    step: int
    row: int
    k: int
    min_confidence: int  # Out of PROBABILITY_SCALE.


@kernel
def take_ask(port: Port, size: int, ask: Ask) -> bool:
    ask.step, ask.row, budget = take(port), take(port), take(port)
    ask.k, confidence_min = budget & (1 << K_BITS) - 1, budget >> K_BITS
    ask.min_confidence = confidence_min * (PROBABILITY_SCALE // CONFIDENCE_MIN_SCALE)
    return (
        size >= ASK_WORDS and ask.k <= DRAFT_LEN_MAX and 0 <= confidence_min <= CONFIDENCE_MIN_SCALE
    )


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
    for place in range(0, length if kind in (SCORED_DRAFT, TREE_DRAFT) else 0, 2):
        put(port, reply.confidences[place] | reply.confidences[place + 1] << CONFIDENCE_BITS)
    for first in range(0, length if kind == TREE_DRAFT else 0, 4):
        word = 0
        for place in range(first, min(first + 4, length)):
            word |= reply.parents[place] + 1 << 8 * (place & 3)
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
def received_token(port: Port, reply: Received, place: int) -> int:
    return peek(port, reply.start + place)


@kernel
def received_confidence(port: Port, reply: Received, place: int) -> int:
    pair = peek(port, reply.start + reply.length + (place >> 1))
    return pair >> CONFIDENCE_BITS * (place & 1) & CONFIDENCE_SCALE


@kernel
def received_parent(port: Port, reply: Received, place: int) -> int:
    """From -1 up. It is not checked to be an earlier place."""
    word = peek(port, reply.start + reply.length + (reply.length + 1) // 2 + (place >> 2))
    return (word >> 8 * (place & 3) & 0xFF) - 1
