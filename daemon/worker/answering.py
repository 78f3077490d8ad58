"""Draft for a group of asks at once.

A look-up is a chain of cache misses: the index's cell, then the history that it points to. Taking
the whole group through one link at a time lets the misses overlap.
"""

from ngramd.daemon.drafters.ngram.drafter import find_continuation
from ngramd.daemon.drafters.ngram.index import prefetch_cell, prefetch_match
from ngramd.daemon.drafters.suffix.drafter import draft
from ngramd.daemon.worker.indexer import catch_up, is_far_behind, queue_if_behind
from ngramd.daemon.worker.requests import counters_of, suffix_of
from ngramd.daemon.worker.state import Ask, ServedRequest, WorkerState
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import struct_at, words
from ngramd.shm.wire.lane import Port, put, put_all, room
from ngramd.shm.wire.records import (
    CONFIDENCE_BITS,
    DRAFT,
    DRAFT_WORDS,
    SCORED_DRAFT,
    put_header,
    scored_draft_words,
)


@kernel
def answer_asks(state: WorkerState, port: Port) -> bool:
    """Write a reply to each held ask. False if the client left no room for one."""
    count = state.asks_held
    state.asks_held = 0
    if count > 1:
        for number in range(count):
            request = struct_at(ServedRequest, state.asks[number].request)
            prefetch_cell(request.index, words(request.history.span), request.history.length)
        for number in range(count):
            request = struct_at(ServedRequest, state.asks[number].request)
            prefetch_match(request.index, words(request.history.span), request.history.length)
    for number in range(count):
        ask = state.asks[number]
        if room(port) < scored_draft_words(ask.k):
            return False
        request = struct_at(ServedRequest, ask.request)
        if request.suffix and ask.k:
            _answer_with_suffix(state, request, ask, port)
        else:
            _answer_with_ngram(request, ask, port)
        queue_if_behind(state, request)
    counters_of(state).drafts += count
    return True


@kernel
def _answer_with_ngram(request: ServedRequest, ask: Ask, port: Port) -> None:
    tokens, length = words(request.history.span), request.history.length
    start = find_continuation(request.index, tokens, length) if ask.k and length else length
    draft_len = min(ask.k, length - start)
    put_header(port, DRAFT, DRAFT_WORDS + draft_len)
    put(port, ask.step)
    put(port, ask.row)
    put_all(port, tokens, start, draft_len)


@kernel
def _answer_with_suffix(state: WorkerState, request: ServedRequest, ask: Ask, port: Port) -> None:
    if request.is_patient or not is_far_behind(request):
        catch_up(state, request)
    space = state.workspace
    draft_len = draft(space, suffix_of(request), request.history, ask.k)
    put_header(port, SCORED_DRAFT, scored_draft_words(draft_len))
    put(port, ask.step)
    put(port, ask.row)
    for position in range(draft_len):
        put(port, space.tokens[position])
    for position in range(0, draft_len, 2):
        put(port, space.confidences[position] | space.confidences[position + 1] << CONFIDENCE_BITS)
