"""Draft for a group of asks at once.

A look-up is a chain of cache misses: the index's cell, then the history that it points to. Taking
the whole group through one link at a time lets the misses overlap.
"""

from ngramd.daemon.ngram.drafter import find_continuation
from ngramd.daemon.ngram.index import prefetch_cell, prefetch_match
from ngramd.daemon.requests import counters_of
from ngramd.daemon.state import ServedRequest, WorkerState
from ngramd.shm.lane import LaneEnd, put, put_all, room
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import struct_at, words
from ngramd.shm.records import DRAFT, DRAFT_WORDS, put_header


@kernel
def answer_asks(state: WorkerState, end: LaneEnd) -> bool:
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
        if room(end) < DRAFT_WORDS + ask.k:
            return False
        request = struct_at(ServedRequest, ask.request)
        tokens, length = words(request.history.span), request.history.length
        start = find_continuation(request.index, tokens, length) if ask.k else length
        draft_len = min(ask.k, length - start)
        put_header(end, DRAFT, DRAFT_WORDS + draft_len)
        put(end, ask.step)
        put(end, ask.row)
        put_all(end, tokens, start, draft_len)
    counters_of(state).drafts += count
    return True
