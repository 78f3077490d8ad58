"""Read the two texts that drafts come from, a request's history and the corpus, in one way."""

from typing import Annotated, Final

from ngramd.daemon.corpus import blocks
from ngramd.daemon.corpus.blocks import CELL_MASK, NO_VALUE, cell_address, holds
from ngramd.daemon.corpus.contexts import MATCH_LEN_MAX, Window
from ngramd.daemon.corpus.layout import (
    BLOCK_CELLS,
    BLOCK_SHIFT,
    CELL_BYTES,
    FIRST_VALUE,
    CorpusView,
)
from ngramd.daemon.corpus.table import Table
from ngramd.daemon.drafters.matching import VECTOR_LEN, agreeing_tail, token_mask, tokens_from
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.arithmetic import count_bits
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import Span, address_of, prefetch, struct_at, word_address, words
from ngramd.shm.native.structs import WORD_BYTES, Struct, struct
from ngramd.shm.native.vectors import Vector, as_bits, load_low_halves, load_vector

HISTORY: Final = 0
CORPUS: Final = 1
SOURCE_NAMES: Final = ("history", "corpus")
SOURCES: Final = len(SOURCE_NAMES)


@struct
class Sources(Struct):
    """What the request in hand may draft from."""

    count: int  # 1 if it has no namespace.
    history: Span
    history_len: int
    namespace: int  # An address.
    corpus: CorpusView
    tables: Annotated[list[Table], SOURCES]


@inlined_kernel
def token_at(sources: Sources, source: int, position: int) -> int:
    """Negative where there is none to draft."""
    if source == CORPUS:
        return blocks.read_token(sources.corpus, struct_at(Namespace, sources.namespace), position)
    return words(sources.history)[position] if 0 < position < sources.history_len else NO_VALUE


@kernel
def position_after(sources: Sources, source: int, position: int) -> int:
    return blocks.next_position(sources.corpus, position) if source == CORPUS else position + 1


@kernel
def prefetch_around(sources: Sources, source: int, position: int) -> None:
    """Start loading what `token_at` and `compare_context` will read."""
    if source == HISTORY:
        prefetch(word_address(words(sources.history), position))
        prefetch(word_address(words(sources.history), position - VECTOR_LEN))
    else:
        prefetch(cell_address(sources.corpus, position & ~CELL_MASK))
        for back in range(0, VECTOR_LEN + 1, VECTOR_LEN // 2):
            prefetch(cell_address(sources.corpus, position) - back * CELL_BYTES)


@inlined_kernel
def compare_context(
    sources: Sources, source: int, position: int, window: Window
) -> tuple[int, int]:
    """Compare what precedes a token that `token_at` found with the window's end.

    Return the length of the match, and how many more agree just before the first difference.
    """
    matched = 0
    while True:
        if source == CORPUS and position & CELL_MASK == FIRST_VALUE:
            previous = blocks.previous_block(sources.corpus, position >> BLOCK_SHIFT)
            if previous == 0:
                return matched, 0
            position = (previous + 1) << BLOCK_SHIFT
        start = address_of(window.tokens) + (window.end - matched - VECTOR_LEN) * WORD_BYTES
        recent = load_vector(start, VECTOR_LEN)
        agreement, length = _compare_vector(sources, source, position, recent)
        tail = min(agreeing_tail(agreement), length)
        matched += tail
        if tail < length or length == 0 or matched >= MATCH_LEN_MAX:
            near = count_bits(agreement >> (VECTOR_LEN - length)) - tail
            return min(matched, MATCH_LEN_MAX), near
        position -= length


@kernel
def find_token(sources: Sources, source: int, position: int, token: int) -> tuple[int, int]:
    """A mask of where `token` lies in the next few positions, and how many those are."""
    if source == HISTORY:
        length = min(VECTOR_LEN, sources.history_len - position)
        mask = token_mask(words(sources.history), position, token) if length > 0 else 0
    elif holds(sources.corpus, position >> BLOCK_SHIFT):
        length = min(VECTOR_LEN, BLOCK_CELLS - (position & CELL_MASK))
        mask = as_bits(load_low_halves(cell_address(sources.corpus, position), VECTOR_LEN) == token)
    else:
        mask = length = 0
    return mask & ((1 << max(length, 0)) - 1), length


@kernel
def _compare_vector(sources: Sources, source: int, end: int, other: Vector) -> tuple[int, int]:
    """The agreement of the vector before `end`, and how much of that vector is the text's."""
    if source == HISTORY:
        earlier = tokens_from(words(sources.history), end - VECTOR_LEN)
        return as_bits(earlier == other), min(end, VECTOR_LEN)
    last = end - 1
    length = (last & CELL_MASK) + 1 - FIRST_VALUE
    address = cell_address(sources.corpus, last) - (VECTOR_LEN - 1) * CELL_BYTES
    return as_bits(load_low_halves(address, VECTOR_LEN) == other), min(length, VECTOR_LEN)
