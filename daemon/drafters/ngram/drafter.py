"""Draft from the n-gram index, and scan the tokens that it does not cover yet."""

from typing import Final

from ngramd.daemon.drafters.interface import Drafter, Request, Turn, options_layout
from ngramd.daemon.drafters.matching import VECTOR_LEN, scan_for_earliest, scan_for_latest
from ngramd.daemon.drafters.ngram.index import (
    Index,
    drop_index,
    extend_index,
    look_up,
    prefetch_look_up,
)
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import (
    Int32Array,
    address_of,
    copy_words,
    prefetch,
    struct_at,
    word_address,
    words,
)
from ngramd.shm.native.structs import WORD_BYTES
from ngramd.shm.options import TIES
from ngramd.shm.wire.records import Reply

# Shorter histories are only scanned. benchmarks/latency/scan_threshold.py finds the break-even.
INDEXED_LEN_MIN: Final = 1024
# New tokens are indexed this many at a time, after the reply. Scanning them is nearly free.
UNINDEXED_LEN_MAX: Final = 32
_SLICE_LEN: Final = 64
_OPTIONS: Final = options_layout("ngram")
_LATEST: Final = TIES.index("latest")


@kernel
def find_continuation(index: Index, tokens: Int32Array, length: int) -> int:
    """Return where in the history the draft starts, or `length` if there is no match."""
    end, matched = look_up(index, tokens, length)
    # The scanned tokens follow the indexed ones, so they win a tie only with `tie="latest"`.
    if index.latest:
        len_min = max(index.len_min, matched)
        scanned = scan_for_latest(tokens, length, index.ends_indexed, len_min, index.len_max)
    else:
        len_min = max(index.len_min, matched + 1)
        scanned = scan_for_earliest(tokens, length, index.ends_indexed, len_min, index.len_max)
    return scanned or end or length


@kernel
def _index_of(request: Request) -> Index:
    index: Index = struct_at(Index, address_of(request.own))
    return index


@kernel
def _open(request: Request, options_address: int) -> bool:
    options, index = struct_at(_OPTIONS, options_address), _index_of(request)
    index.len_min = options.prompt_lookup_min
    index.len_max = options.prompt_lookup_max
    index.latest = options.tie == _LATEST
    return bool(index.len_min <= index.len_max)


@kernel
def _draft(request: Request, turn: Turn, reply: Reply) -> int:
    tokens, length = words(request.history.span), request.history.length
    start = find_continuation(_index_of(request), tokens, length) if length else 0
    draft_len = min(turn.k, length - start)
    copy_words(tokens, start, reply.tokens, 0, draft_len)
    return draft_len


@kernel
def _prefetch_tail(request: Request) -> None:
    """Prefetch the history's unindexed end, which every draft scans."""
    tokens, length = words(request.history.span), request.history.length
    for position in range(length - UNINDEXED_LEN_MAX - VECTOR_LEN, length + VECTOR_LEN, VECTOR_LEN):
        prefetch(word_address(tokens, position))


@kernel
def _prepare(request: Request, turn: Turn) -> bool:
    history, is_first = request.history, turn.prepare_calls == 0
    prefetch_look_up(_index_of(request), words(history.span), history.length, is_first)
    return is_first


@kernel
def _has_work(request: Request) -> bool:
    length, indexed = request.history.length, _index_of(request).ends_indexed
    return length >= INDEXED_LEN_MIN and length - indexed >= UNINDEXED_LEN_MAX


@kernel
def _work(request: Request, granted_bytes: int) -> int:
    history, index = request.history, _index_of(request)
    stop_end = min(history.length, index.ends_indexed + _SLICE_LEN)
    planned_len = max(history.length, request.planned_len)
    return extend_index(index, words(history.span), stop_end, planned_len, granted_bytes)


@kernel
def _size_bytes(request: Request) -> int:
    return _index_of(request).table.size * WORD_BYTES


@kernel
def _free(request: Request) -> None:
    drop_index(_index_of(request))


# This drafter needs no `lag`, because the scan gives the same draft as the index.
DRAFTER: Final = Drafter(
    Index,
    _open,
    _draft,
    prepare=_prepare,
    note_tokens=_prefetch_tail,
    has_work=_has_work,
    work=_work,
    size_bytes=_size_bytes,
    free=_free,
)
