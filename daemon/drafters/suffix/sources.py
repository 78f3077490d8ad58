"""Read the two sources of drafts, a request's history and the corpus, through one interface."""

from typing import Annotated, Final

from ngramd.daemon.corpus.index.contexts import MATCH_LEN_MAX, Window
from ngramd.daemon.corpus.index.table import Bucket, Table, bucket_address, merge_entries
from ngramd.daemon.corpus.store import blocks, layout
from ngramd.daemon.corpus.store.blocks import CELL_MASK, NO_VALUE, cell_address, has_key, holds
from ngramd.daemon.corpus.store.shares import ORDINAL_MASK, PINNED, Account, find_account
from ngramd.daemon.corpus.store.writer import aim_at_corpus
from ngramd.daemon.drafters.matching import VECTOR_LEN, agreeing_tail, token_mask, tokens_from
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.arithmetic import count_bits
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import (
    Span,
    address_of,
    clear,
    prefetch,
    struct_at,
    word_address,
    words,
)
from ngramd.shm.native.structs import WORD_BYTES, Struct, struct
from ngramd.shm.native.vectors import Vector, as_bits, load_low_halves, load_vector

HISTORY: Final = 0
CORPUS: Final = 1
SOURCE_NAMES: Final = ("history", "corpus")
SOURCES: Final = len(SOURCE_NAMES)
_LONG_AGO: Final = 1 << 40


@struct
class Sources(Struct):
    """These are the texts and tables that one request may draft from."""

    count: int  # 2, or 1 if the request has no namespace and so only its history.
    history: Span
    history_len: int
    namespace: int  # The address of a Namespace, or 0.
    base: int  # The address of the base Namespace, or 0. Its text counts as part of CORPUS.
    blocks_taken: int  # How many blocks the namespace has ever taken.
    corpus: layout.CorpusView
    tables: Annotated[list[Table], SOURCES]
    base_table: Table
    merged: Bucket  # Scratch for `_merge_with_base`.


@inlined_kernel
def select_namespace(sources: Sources) -> None:
    namespace = struct_at(Namespace, sources.namespace)
    aim_at_corpus(sources.tables[CORPUS], sources.corpus, namespace)
    account = find_account(sources.corpus, namespace)
    sources.blocks_taken = struct_at(Account, account).taken if account else 0
    if sources.base:
        aim_at_corpus(sources.base_table, sources.corpus, struct_at(Namespace, sources.base))


@inlined_kernel
def prefetch_bucket(sources: Sources, source: int, context: int) -> None:
    prefetch(bucket_address(sources.tables[source], context))
    if sources.base and source == CORPUS:
        prefetch(bucket_address(sources.base_table, context))


@inlined_kernel
def bucket_for(sources: Sources, source: int, context: int) -> int:
    """Return the address of the context's bucket, which is valid until the next call."""
    if sources.base and source == CORPUS:
        return _merge_with_base(sources, context)
    return bucket_address(sources.tables[source], context)


@kernel
def _merge_with_base(sources: Sources, context: int) -> int:
    table = sources.tables[CORPUS]
    clear(address_of(sources.merged), layout.BUCKET_BYTES)
    merge_entries(table, context, sources.merged, table)
    merge_entries(sources.base_table, context, sources.merged, table)
    return int(address_of(sources.merged))


@inlined_kernel
def age_of(sources: Sources, source: int, position: int) -> int:
    """Return a position's age within its namespace, so that other tenants change no draft."""
    age, block = sources.tables[source].position_limit - position, position >> layout.BLOCK_SHIFT
    if source == HISTORY or not holds(sources.corpus, block):
        return age
    ordinal = blocks.read(sources.corpus, block, layout.ORDINAL, layout.TOKEN)
    namespace = struct_at(Namespace, sources.namespace)
    if sources.base and not has_key(sources.corpus, namespace, block):
        return _LONG_AGO + age
    if ordinal < 0:
        return _LONG_AGO + age if ordinal in (PINNED, NO_VALUE) else age
    later_blocks = sources.blocks_taken - ordinal & ORDINAL_MASK
    return max(later_blocks << layout.BLOCK_SHIFT, layout.BLOCK_CELLS) - (position & CELL_MASK)


@inlined_kernel
def token_at(sources: Sources, source: int, position: int) -> int:
    """Return the token at a position, or a negative number if none there may be drafted."""
    if source == CORPUS:
        token = blocks.read_token(sources.corpus, struct_at(Namespace, sources.namespace), position)
        return _base_token_at(sources, position) if sources.base and token < 0 else token
    return words(sources.history)[position] if 0 < position < sources.history_len else NO_VALUE


@kernel
def _base_token_at(sources: Sources, position: int) -> int:
    return blocks.read_token(sources.corpus, struct_at(Namespace, sources.base), position)


@kernel
def position_after(sources: Sources, source: int, position: int) -> int:
    return blocks.next_position(sources.corpus, position) if source == CORPUS else position + 1


@kernel
def prefetch_around(sources: Sources, source: int, position: int) -> None:
    """Prefetch what `token_at` and `compare_context` will read."""
    if source == HISTORY:
        prefetch(word_address(words(sources.history), position))
        prefetch(word_address(words(sources.history), position - VECTOR_LEN))
    else:
        prefetch(cell_address(sources.corpus, position & ~CELL_MASK))
        for back in range(0, VECTOR_LEN + 1, VECTOR_LEN // 2):
            prefetch(cell_address(sources.corpus, position) - back * layout.CELL_BYTES)


@inlined_kernel
def compare_context(
    sources: Sources, source: int, position: int, window: Window
) -> tuple[int, int]:
    """Compare the window's end with the text before a token that `token_at` found.

    Return the length of the match, and how many more agree just before the first difference.
    """
    matched = 0
    while True:
        if source == CORPUS and position & CELL_MASK == layout.FIRST_VALUE:
            block = position >> layout.BLOCK_SHIFT
            previous = blocks.linked_block(sources.corpus, block, layout.TO_PREVIOUS)
            if previous == 0:
                return matched, 0
            position = (previous + 1) << layout.BLOCK_SHIFT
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
    """Return a mask of where `token` occurs in the next few positions, and how many it covers."""
    if source == HISTORY:
        length = min(VECTOR_LEN, sources.history_len - position)
        mask = token_mask(words(sources.history), position, token) if length > 0 else 0
    elif holds(sources.corpus, position >> layout.BLOCK_SHIFT):
        length = min(VECTOR_LEN, layout.BLOCK_CELLS - (position & CELL_MASK))
        mask = as_bits(load_low_halves(cell_address(sources.corpus, position), VECTOR_LEN) == token)
    else:
        mask = length = 0
    return mask & ((1 << max(length, 0)) - 1), length


@kernel
def _compare_vector(sources: Sources, source: int, end: int, other: Vector) -> tuple[int, int]:
    """Return a mask of where the vector before `end` equals `other`, and its valid length."""
    if source == HISTORY:
        earlier = tokens_from(words(sources.history), end - VECTOR_LEN)
        return as_bits(earlier == other), min(end, VECTOR_LEN)
    last = end - 1
    length = (last & CELL_MASK) + 1 - layout.FIRST_VALUE
    address = cell_address(sources.corpus, last) - (VECTOR_LEN - 1) * layout.CELL_BYTES
    return as_bits(load_low_halves(address, VECTOR_LEN) == other), min(length, VECTOR_LEN)
