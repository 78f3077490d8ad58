"""Make a draft: choose the likeliest next token, again and again.

For each token it gathers candidates, which have followed contexts like the present one, and a small
fitted network gives each a probability.
"""

import ctypes
import math
from typing import Final

from ngramd.daemon.corpus.contexts import (
    LEAD_LEN,
    MATCH_LEN_MAX,
    Window,
    open_window,
    push,
    token_hash,
)
from ngramd.daemon.corpus.counting import SLICE_LEN, Tally
from ngramd.daemon.corpus.layout import CorpusMemory
from ngramd.daemon.corpus.storing import aim_at_corpus
from ngramd.daemon.corpus.table import Bucket, Table, bucket_address, entries_of
from ngramd.daemon.drafters.interface import Drafter, Request, options_layout
from ngramd.daemon.drafters.matching import match_len, scan_for_latest
from ngramd.daemon.drafters.suffix.candidates import (
    NO_CANDIDATE,
    UNCHECKED,
    Candidates,
    candidate_at,
    check_hints,
    clear_candidates,
    describe_tokens,
)
from ngramd.daemon.drafters.suffix.gathering import (
    add_current_copy,
    add_resumptions,
    add_successors,
    prefetch_buckets,
)
from ngramd.daemon.drafters.suffix.indexing import (
    HistoryIndex,
    drop_table,
    extend_table,
    index_bytes,
    uncounted_len,
)
from ngramd.daemon.drafters.suffix.scorer import (
    Scorer,
    load_weights,
    read_weights,
    score,
    set_situation,
)
from ngramd.daemon.drafters.suffix.sources import CORPUS, HISTORY, Sources
from ngramd.daemon.drafters.suffix.trail import Trail, follow, set_copy
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.arithmetic import float32, magnitude
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, copy_bytes, struct_at, words
from ngramd.shm.native.structs import Struct, allocate, struct
from ngramd.shm.native.token_buffer import TokenBuffer
from ngramd.shm.options import CHANCE_SCALE
from ngramd.shm.wire.records import CONFIDENCE_SCALE, Reply

_TRAIL_BYTES: Final = ctypes.sizeof(Trail)
_TABLE_BYTES: Final = ctypes.sizeof(Table)
_FOLLOWED_LEN_MAX: Final = 1024  # Of the tokens since the last draft.
_RESCUE_LEN: Final = 16_384  # So far back is scanned for a token that a full bucket may have lost.
# Within a draft, the tables are not read while a copy is this long, or the draft this unlikely.
_SURE_COPY_LEN: Final = 32
_HOPELESS_CONFIDENCE: Final = 0.02
_SCORE_MAX: Final = float32(30)  # Keeps the odds finite.
_PREDICTION_TRUST: Final = 16  # A prediction starts out as good as a copy of this length.
_OPTIONS: Final = options_layout("suffix")


@struct
class State(Struct):
    """For each request. Positions are the history's, which starts with the prediction."""

    index: HistoryIndex
    trail: Trail
    followed_len: int  # The trail has moved past the tokens up to here.
    min_confidence: float


@struct
class Workspace(Struct):
    """Scratch for one draft at a time."""

    scorer: Scorer  # First, to start on a cache line.
    empty_bucket: Bucket  # Stands in for a table that is not ready.
    candidates: Candidates
    window: Window
    tally: Tally
    sources: Sources
    trail: Trail  # The request's, moved along the draft.
    prompt_len: int
    response_len: int


@kernel
def _draft(request: Request, k: int, reply: Reply) -> int:
    space, state = struct_at(Workspace, request.workspace), state_of(request)
    begin_draft(space, request)
    running = 1.0
    for length in range(k):
        number, confidence = choose_token(space, length, running)
        running *= confidence / CONFIDENCE_SCALE
        if number == NO_CANDIDATE:
            return length
        take_token(space, state, number, length)
        if running < state.min_confidence:
            return length
        reply.tokens[length] = candidate_at(space.candidates, number).token
        reply.confidences[length] = confidence
    return k


@kernel
def begin_draft(space: Workspace, request: Request) -> None:
    history, state = request.history, state_of(request)
    sources, tokens, length = space.sources, words(history.span), history.length
    sources.count = 2 if request.namespace else 1
    sources.history.address = history.span.address
    sources.history.size = history.span.size
    sources.history_len = length
    sources.namespace = request.namespace
    copy_bytes(address_of(sources.tables[HISTORY]), address_of(state.index.table), _TABLE_BYTES)
    if state.index.length == 0:
        sources.tables[HISTORY].buckets = address_of(space.empty_bucket)
        sources.tables[HISTORY].bucket_count = 1
    if request.namespace:
        namespace = struct_at(Namespace, request.namespace)
        aim_at_corpus(sources.tables[CORPUS], sources.corpus, namespace)
    open_window(space.window, tokens, length, LEAD_LEN)
    prefetch_buckets(sources, space.window)
    for position in range(max(state.followed_len, length - _FOLLOWED_LEN_MAX), length):
        follow(state.trail, sources, tokens[position])
    state.followed_len = length
    if state.index.length < length:  # Until a long prompt is indexed, a scan has to do.
        _scan_for_copy(state, history, state.index.length)
    elif length and not _has_successors(sources.tables[HISTORY], tokens[length - 1]):
        _scan_for_copy(state, history, max(0, length - _RESCUE_LEN))
    copy_bytes(address_of(space.trail), address_of(state.trail), _TRAIL_BYTES)
    space.prompt_len = request.prompt_len
    space.response_len = length - request.prompt_len


@kernel
def choose_token(space: Workspace, drafted: int, running: float) -> tuple[int, int]:
    """The best candidate's number and confidence."""
    candidates = space.candidates
    _gather(space, drafted, running)
    longest = magnitude(0)
    for number in range(candidates.count):
        longest = max(longest, magnitude(candidate_at(candidates, number).best.length))
    set_situation(space.scorer, candidates.situation)
    best, best_odds, total_odds = NO_CANDIDATE, float32(0), float32(1)
    for number in range(candidates.count):
        candidate = candidate_at(candidates, number)
        if candidate.token != UNCHECKED:
            candidate.evidence.match_lead = 1 + magnitude(candidate.best.length) - longest
            odds = math.exp(min(score(space.scorer, candidate.evidence), _SCORE_MAX))
            total_odds += odds
            if odds > best_odds:
                best, best_odds = number, odds
    return best, max(1, int(best_odds / total_odds * CONFIDENCE_SCALE))


@kernel
def take_token(space: Workspace, state: State, number: int, drafted: int) -> None:
    candidate = candidate_at(space.candidates, number)
    push(space.window, candidate.token)
    prefetch_buckets(space.sources, space.window)
    best = candidate.best
    if best.length >= space.trail.current.length:
        set_copy(space.trail.current, best.source, best.position, best.length)
        if drafted == 0:  # So far, nothing rests on a guess.
            set_copy(state.trail.current, best.source, best.position, best.length)
    follow(space.trail, space.sources, candidate.token)


@kernel
def _gather(space: Workspace, drafted: int, running: float) -> None:
    candidates, sources, window = space.candidates, space.sources, space.window
    situation = candidates.situation
    clear_candidates(candidates)
    add_current_copy(candidates, space.trail, sources)
    is_settled = space.trail.current.length >= _SURE_COPY_LEN or running < _HOPELESS_CONFIDENCE
    if drafted and candidates.count and is_settled:
        situation.is_only_copying = 1
    else:
        add_resumptions(candidates, space.trail, sources, window)
        add_successors(candidates, sources, window, space.response_len + drafted)
        check_hints(candidates, sources, window)
        describe_tokens(candidates, sources, space.trail.broken, space.prompt_len)
    situation.candidates = magnitude(candidates.count)
    situation.response_len = magnitude(min(space.response_len + drafted, 1024)) / float32(2)
    situation.history_len = magnitude(min(sources.history_len, 16384)) / float32(4)
    situation.usual_copy_len = space.trail.usual_len
    situation.has_corpus = sources.count - 1


@kernel
def _has_successors(table: Table, token: int) -> bool:
    context = token_hash(token)
    return entries_of(table, bucket_address(table, context), context) != 0


@kernel
def _scan_for_copy(state: State, history: TokenBuffer, first_end: int) -> None:
    tokens, length, current = words(history.span), history.length, state.trail.current
    len_min = current.length + 1 if current.position else 1
    end = scan_for_latest(tokens, length, first_end, len_min, MATCH_LEN_MAX)
    if end:
        set_copy(current, HISTORY, end, match_len(tokens, end, length, MATCH_LEN_MAX))


@kernel
def state_of(request: Request) -> State:
    state: State = struct_at(State, address_of(request.own))
    return state


@kernel
def _open(request: Request, options_address: int) -> bool:
    state = state_of(request)
    state.followed_len = request.prompt_len
    state.min_confidence = struct_at(_OPTIONS, options_address).min_confidence / CHANCE_SCALE
    if request.has_prediction:
        set_copy(state.trail.current, HISTORY, 1, _PREDICTION_TRUST)
    return True


@kernel
def _has_work(request: Request) -> bool:
    """Only whole slices, so that a draft does not depend on how its prompt's chunks came."""
    return request.history.length - state_of(request).index.length >= SLICE_LEN


@kernel
def _lag(request: Request) -> int:
    return uncounted_len(state_of(request).index, request.history.length)


@kernel
def _work(request: Request, granted_bytes: int) -> int:
    index, tally = state_of(request).index, struct_at(Workspace, request.workspace).tally
    return extend_table(index, tally, request.history, request.planned_len, granted_bytes)


@kernel
def _size_bytes(request: Request) -> int:
    return index_bytes(state_of(request).index)


@kernel
def _free(request: Request) -> None:
    drop_table(state_of(request).index)


def _new_workspace(corpus: CorpusMemory) -> Workspace:
    space = allocate(Workspace)
    space.sources.corpus = corpus.view()
    load_weights(space.scorer, read_weights())
    return space


DRAFTER: Final = Drafter(
    State,
    _open,
    _draft,
    has_work=_has_work,
    lag=_lag,
    work=_work,
    size_bytes=_size_bytes,
    free=_free,
    new_workspace=_new_workspace,
)
