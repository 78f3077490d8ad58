"""Make a draft by repeatedly choosing the likeliest next token.

The candidates for a token are those that have followed similar contexts, and a small network gives
each a probability. This look-up is a chain of cache misses, so a draft advances in stages, each of
which ends by prefetching what the next one reads. Inside a long copy the look-up is left out.
In a respelled copy, the edit cursor takes the place of the plain copy.

A chain continues with the likeliest candidate. A tree is offered all of them, and continues from
the offer with the highest cumulative probability.
"""

from typing import Annotated, Final

from ngramd.daemon.corpus.index import contexts
from ngramd.daemon.corpus.index.table import Bucket, may_have_lost
from ngramd.daemon.drafters.interface import Request, Turn
from ngramd.daemon.drafters.matching import VECTOR_LEN, match_len, scan_for_latest
from ngramd.daemon.drafters.suffix import gathering
from ngramd.daemon.drafters.suffix.candidates import (
    NO_CANDIDATE,
    UNCHECKED,
    Candidates,
    add_match,
    blend_in,
    candidate_at,
    check_hints,
    clear_candidates,
    describe_tokens,
    hinting_sources,
    likeliest,
)
from ngramd.daemon.drafters.suffix.cursor import (
    Copy,
    CopyCursor,
    follow,
    move_on,
    prefetch_cursor,
    set_copy,
)
from ngramd.daemon.drafters.suffix.edit_cursor import INSERTED, EditCursor, Predictor, follow_edits
from ngramd.daemon.drafters.suffix.indexing import HistoryIndex
from ngramd.daemon.drafters.suffix.respelling import Respelling, catch_up
from ngramd.daemon.drafters.suffix.scorer import (
    Copying,
    Scorer,
    candidate_odds,
    copy_odds,
    set_situation,
)
from ngramd.daemon.drafters.suffix.sources import (
    HISTORY,
    Sources,
    position_after,
    select_namespace,
    token_at,
)
from ngramd.daemon.drafters.suffix.tree import (
    Tree,
    cursor_after,
    edit_cursor_after,
    load_path,
    node_at,
    offer,
)
from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.native.arithmetic import float32, magnitude
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.memory import (
    address_of,
    copy_struct,
    prefetch,
    struct_at,
    word_address,
    words,
)
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.options import PROBABILITY_SCALE
from ngramd.shm.wire.records import CONFIDENCE_SCALE

# What a draft does next.
_BEGIN: Final = 0
_READ_TABLES: Final = 1
_CHECK_HINTS: Final = 2
_CHOOSE: Final = 3
_DONE: Final = 4

_FOLLOWED_LEN_MAX: Final = 1024  # The cursor follows at most this many tokens since the last draft.
# These limit how far back the history is scanned.
_UNINDEXED_SCAN_LEN: Final = 1 << 17  # While the history is not indexed yet.
_EVICTED_SCAN_LEN: Final = 1 << 14  # For a token that a full bucket may have evicted.
_HURRIED_SCAN_LEN: Final = 1 << 11
_SCAN_OVERHANG: Final = contexts.LEAD_LEN + VECTOR_LEN  # A scan reads this far before its range.
# A look-up pays if the draft is likely right so far, and the more so the less likely the copy is.
_LOOK_UP_PROBABILITY_MIN: Final = 0.05 * PROBABILITY_SCALE
_LOOK_UP_PROBABILITY_PER_ODDS: Final = 0.1 * PROBABILITY_SCALE
_HURRIED_PROBABILITY_MIN: Final = PROBABILITY_SCALE // 8  # A hurried draft ends below this.
_SURE_COPY_LEN: Final = 24  # A copy of this length continues with no look-up.
_SHIFT_DEPTH_MAX: Final = 4  # A match that begins later in a draft is seldom right.
_COPY_LEN_MAX: Final = 1024  # Longer copies score the same, as the training data has few.


@struct
class State(Struct):
    """Each request keeps this. Positions index the history, which starts with any prediction."""

    index: HistoryIndex
    cursor: CopyCursor  # It has moved past the tokens up to the index's `settled_len`.
    respelling: Respelling
    min_confidence: Int32  # Out of PROBABILITY_SCALE.
    wants_trees: bool


@struct
class Draft(Struct):
    """This is a draft in progress. Its tokens, or a tree's current path, end the window."""

    stage: int
    length: int
    k: int
    is_hurried: bool
    is_tree: bool  # A hurried draft is a chain, which needs fewer look-ups.
    cumulative: int  # The probability that all tokens so far are right, out of PROBABILITY_SCALE.
    min_confidence: int  # The lowest `cumulative` that is still drafted.
    copied_token: int
    copy_odds: float
    prompt_len: int
    response_len: int
    new_len: int  # How many tokens have arrived since the last draft.
    predictor: int  # The address of a Predictor if the copy is respelled, or else 0.
    shift: int  # How far before itself the draft's start is found in the prompt, or 0.
    shift_match_len: int
    cursor: CopyCursor  # A copy of the request's cursor, moved along the draft.
    sources: Sources
    copying: Copying
    candidates: Candidates
    confidences: Annotated[list[Int32], DRAFT_LEN_MAX]
    window: contexts.Window
    edit_cursor: EditCursor
    respelled: Copy  # Where the edit cursor's token is, or the last that its edit deletes.
    tree: Tree


@kernel
def state_of(request: Request) -> State:
    state: State = struct_at(State, address_of(request.own))
    return state


@inlined_kernel
def set_up(draft: Draft, request: Request, turn: Turn, empty_bucket: Bucket) -> None:
    """Start a draft, and prefetch for `begin`. `empty_bucket` stands in for an unbuilt table."""
    history, state, sources = request.history, state_of(request), draft.sources
    draft.stage, draft.length, draft.cumulative = _BEGIN, 0, PROBABILITY_SCALE
    draft.k, draft.is_hurried = turn.k, turn.is_hurried
    draft.is_tree = state.wants_trees and not turn.is_hurried
    if draft.is_tree:
        draft.tree.size = draft.tree.offered = 0
    draft.min_confidence = max(state.min_confidence, turn.min_confidence)
    draft.prompt_len, draft.response_len = request.prompt_len, history.length - request.prompt_len
    sources.count = 2 if request.namespace else 1
    sources.history.address, sources.history.size = history.span.address, history.span.size
    sources.history_len, sources.namespace = history.length, request.namespace
    sources.base = request.base
    copy_struct(sources.tables[HISTORY], state.index.table)
    if state.index.length == 0:
        sources.tables[HISTORY].buckets = address_of(empty_bucket)
        sources.tables[HISTORY].bucket_count = 1
    prefetch(request.namespace)
    for back in range(0, contexts.LEAD_LEN + 1, VECTOR_LEN):
        prefetch(word_address(words(history.span), history.length - back))
    prefetch_cursor(state.cursor, sources)


@inlined_kernel
def advance(draft: Draft, request: Request, scorer: Scorer) -> bool:
    """Do one stage, and return whether there is another."""
    stage = draft.stage
    if stage == _READ_TABLES:
        if not gathering.probe(draft.candidates, draft.sources, draft.window):
            read_tables(draft, request)
            draft.stage = _CHECK_HINTS
    elif stage == _CHECK_HINTS:
        check_hints(draft.candidates, draft.sources, draft.window)
        draft.stage = _CHOOSE
    elif stage != _DONE:
        state, wants_more = state_of(request), True
        if stage == _BEGIN:
            begin(draft, request)
        else:
            wants_more = take_candidate(draft, state, scorer)
        while wants_more and is_worth_copying(draft, scorer):
            wants_more = take_copy(draft, state)
        if wants_more:
            gathering.start_probing(draft.candidates, draft.sources, draft.window)
        draft.stage = _READ_TABLES if wants_more else _DONE
    return draft.stage != _DONE


@inlined_kernel
def begin(draft: Draft, request: Request) -> None:
    """Catch up with the tokens that have arrived since the last draft."""
    state, sources = state_of(request), draft.sources
    tokens, length = words(request.history.span), request.history.length
    if request.namespace:
        select_namespace(sources)
    contexts.open_window(draft.window, tokens, length, contexts.LEAD_LEN)
    for position in range(max(state.index.settled_len, length - _FOLLOWED_LEN_MAX), length):
        follow(state.cursor, sources, tokens[position])
    draft.new_len, state.index.settled_len = length - state.index.settled_len, length
    if state.cursor.current.length < _SURE_COPY_LEN:
        _scan_for_copy(draft, request, min(length - state.index.length, _UNINDEXED_SCAN_LEN))
    copy_struct(draft.cursor, state.cursor)
    draft.shift = draft.shift_match_len = 0
    _note_shift(draft, draft.cursor.current)
    draft.predictor = catch_up(
        state.respelling, draft.edit_cursor, tokens[:length], draft.prompt_len, draft.is_hurried
    )


@inlined_kernel
def is_worth_copying(draft: Draft, scorer: Scorer) -> bool:
    """Return whether the current copy has a next token that a look-up would seldom improve on."""
    if _is_respelling(draft):
        return _is_worth_respelling(draft)
    copying, cursor = draft.copying, draft.cursor
    draft.copied_token = token_at(draft.sources, cursor.current.source, cursor.current.position)
    if draft.copied_token < 0:
        return False
    copying.copy_len = magnitude(min(cursor.current.length, _COPY_LEN_MAX))
    copying.usual_copy_len = cursor.usual_len
    copying.is_from_corpus = cursor.current.source
    copying.response_len = _response_magnitude(draft)
    last = draft.confidences[draft.length - 1] if draft.length else 0
    copying.last_confidence = float32(last) * float32(1 / CONFIDENCE_SCALE)
    draft.copy_odds = copy_odds(scorer, copying)
    return cursor.current.length >= _SURE_COPY_LEN or not _is_worth_looking_up(draft)


@inlined_kernel
def _is_respelling(draft: Draft) -> bool:
    return draft.predictor != 0 and draft.edit_cursor.token >= 0


@kernel
def _is_worth_respelling(draft: Draft) -> bool:
    """Do as `is_worth_copying` does, with the edit cursor's token."""
    cursor = draft.edit_cursor
    draft.copied_token = cursor.token
    draft.copy_odds = cursor.probability / (float32(1) - cursor.probability)
    position = min(cursor.edit.end - (cursor.kind == INSERTED), draft.prompt_len - 1)
    set_copy(draft.respelled, HISTORY, position, 0)
    return not _is_worth_looking_up(draft)


@inlined_kernel
def _is_worth_looking_up(draft: Draft) -> bool:
    threshold = _LOOK_UP_PROBABILITY_MIN + _LOOK_UP_PROBABILITY_PER_ODDS * draft.copy_odds
    return draft.cumulative >= threshold and not draft.is_hurried


@inlined_kernel
def take_copy(draft: Draft, state: State) -> bool:
    """Draft the token that `is_worth_copying` found. Return whether the draft wants more."""
    probability = draft.copy_odds / (draft.copy_odds + float32(1))
    if draft.is_tree:
        occurrence = draft.respelled if _is_respelling(draft) else draft.cursor.current
        _offer_token(draft, draft.copied_token, probability, occurrence)
        return take_offer(draft)
    if draft.predictor:
        follow(draft.cursor, draft.sources, draft.copied_token)
        _follow_edits(draft, draft.copied_token)
    else:
        move_on(draft.cursor, draft.sources, True)
    return _add_token(draft, draft.copied_token, probability)


@inlined_kernel
def read_tables(draft: Draft, request: Request) -> None:
    """Gather the candidates for the next token, once probing has ended."""
    candidates, sources, window = draft.candidates, draft.sources, draft.window
    last = contexts.token_hash(window.tokens[window.end - 1])
    has_no_copy = draft.length == 0 and draft.cursor.current.position == 0
    if has_no_copy and may_have_lost(sources.tables[HISTORY], last):
        _scan_for_copy(draft, request, _EVICTED_SCAN_LEN)
        copy_struct(draft.cursor, state_of(request).cursor)
    clear_candidates(candidates, draft.is_tree and draft.length == 0)  # Only a tree's root is wide.
    gathering.add_current_copy(candidates, draft.cursor, sources)
    if _is_respelling(draft):
        add_match(candidates, draft.copied_token, HISTORY, draft.respelled.position, 0)
    gathering.add_resumptions(candidates, draft.cursor, sources, window)
    gathering.add_successors(candidates, sources, window, draft.response_len + draft.length)


@inlined_kernel
def take_candidate(draft: Draft, state: State, scorer: Scorer) -> bool:
    """Draft the likeliest candidate after `check_hints`. Return whether the draft wants more."""
    number, total_odds = score_candidates(draft, scorer)
    if _is_respelling(draft):
        cursor = draft.edit_cursor
        total_odds = blend_in(draft.candidates, cursor.token, cursor.probability, total_odds)
        number = likeliest(draft.candidates)
    if number == NO_CANDIDATE:
        return draft.is_tree and take_offer(draft)
    candidate = candidate_at(draft.candidates, number)
    best = candidate.best
    # The first token's match involves no drafted token, so the request's own cursor may keep it.
    if draft.length == 0 and best.length >= draft.cursor.current.length:
        set_copy(state.cursor.current, best.source, best.position, best.length)
    if draft.length <= _SHIFT_DEPTH_MAX:
        _note_shift(draft, best)
    if draft.is_tree:
        _offer_candidates(draft, total_odds)
        return take_offer(draft)
    _move_past(draft, candidate.token, best)
    return _add_token(draft, candidate.token, candidate.odds / total_odds)


@kernel
def take_offer(draft: Draft) -> bool:
    """Add a tree's best offer as a node, and continue from it. Return whether it wants more."""
    tree = draft.tree
    if tree.size == tree.offered:
        return False
    node, saved_cursor = node_at(tree, tree.size), cursor_after(tree, tree.size - 1)
    copy_struct(saved_cursor, draft.cursor)
    if draft.predictor:
        copy_struct(edit_cursor_after(tree, tree.size - 1), draft.edit_cursor)
        copy_struct(draft.edit_cursor, edit_cursor_after(tree, node.parent))
    tree.size += 1
    if tree.size == draft.k:
        return False
    copy_struct(draft.cursor, cursor_after(tree, node.parent))
    _move_past(draft, node.token, node.occurrence)
    load_path(tree, draft.window)
    draft.length, draft.cumulative = node.depth, node.cumulative
    draft.confidences[node.depth - 1] = node.confidence
    return True


@inlined_kernel
def _move_past(draft: Draft, token: int, occurrence: Copy) -> None:
    if occurrence.length >= draft.cursor.current.length:
        set_copy(draft.cursor.current, occurrence.source, occurrence.position, occurrence.length)
    follow(draft.cursor, draft.sources, token)
    if draft.is_tree and draft.cursor.current.position == 0:  # Spare each branch a look-up.
        position = position_after(draft.sources, occurrence.source, occurrence.position)
        set_copy(draft.cursor.current, occurrence.source, position, occurrence.length + 1)
    if draft.predictor:
        _follow_edits(draft, token)


@kernel
def _follow_edits(draft: Draft, token: int) -> None:
    prompt = words(draft.sources.history)[: draft.prompt_len]
    follow_edits(draft.edit_cursor, struct_at(Predictor, draft.predictor), prompt, token)


@inlined_kernel
def _note_shift(draft: Draft, copy: Copy) -> None:
    """Keep the longest match in the prompt, so that the next step can see if it was copied."""
    is_in_prompt = copy.source == HISTORY and copy.position < draft.prompt_len
    if is_in_prompt and copy.length > draft.shift_match_len:
        draft.shift = draft.sources.history_len + draft.length - copy.position
        draft.shift_match_len = copy.length


@inlined_kernel
def score_candidates(draft: Draft, scorer: Scorer) -> tuple[int, float]:
    """Score the candidates. Return the best, and the sum of their odds plus 1 for "none"."""
    candidates, longest = draft.candidates, magnitude(0)
    describe_tokens(candidates, draft.sources, draft.cursor.broken, draft.prompt_len)
    situation = candidates.situation
    situation.candidates = magnitude(candidates.count)
    situation.response_len = _response_magnitude(draft)
    situation.history_len = magnitude(min(draft.sources.history_len, 16384)) / float32(4)
    situation.usual_copy_len = draft.cursor.usual_len
    situation.has_corpus = draft.sources.count - 1
    for number in range(candidates.count):
        longest = max(longest, magnitude(candidate_at(candidates, number).best.length))
    set_situation(scorer, situation)
    best, best_odds, total_odds = NO_CANDIDATE, float32(0), float32(1)
    for number in range(candidates.count):
        candidate = candidate_at(candidates, number)
        if candidate.token != UNCHECKED:
            candidate.evidence.match_lead = 1 + magnitude(candidate.best.length) - longest
            odds = candidate_odds(scorer, candidate.evidence, hinting_sources(candidate))
            candidate.odds = odds
            total_odds += odds
            best, best_odds = number if odds > best_odds else best, max(odds, best_odds)
    return best, total_odds


@kernel
def _offer_candidates(draft: Draft, total_odds: float) -> None:
    for number in range(draft.candidates.count):
        candidate = candidate_at(draft.candidates, number)
        if candidate.token != UNCHECKED:
            _offer_token(draft, candidate.token, candidate.odds / total_odds, candidate.best)


@inlined_kernel
def _offer_token(draft: Draft, token: int, probability: float, occurrence: Copy) -> None:
    confidence = _confidence_of(probability)
    cumulative = draft.cumulative * confidence // CONFIDENCE_SCALE
    if cumulative >= draft.min_confidence:
        offer(draft.tree, draft.k, cumulative, confidence, token, occurrence)


@kernel
def _confidence_of(probability: float) -> int:
    return max(1, int(probability * float32(CONFIDENCE_SCALE)))


@kernel
def _add_token(draft: Draft, token: int, probability: float) -> bool:
    confidence = _confidence_of(probability)
    draft.cumulative = draft.cumulative * confidence // CONFIDENCE_SCALE
    if draft.cumulative < draft.min_confidence:
        return False
    contexts.push(draft.window, token)
    draft.confidences[draft.length] = confidence
    draft.length += 1
    ends_early = draft.is_hurried and draft.cumulative < _HURRIED_PROBABILITY_MIN
    return draft.length < draft.k and not ends_early


@kernel
def _response_magnitude(draft: Draft) -> float:
    return magnitude(min(draft.response_len + draft.length, 1024)) / float32(2)


@kernel
def _scan_for_copy(draft: Draft, request: Request, scan_len: int) -> None:
    """Point the request's cursor at a longer match, if the last `scan_len` tokens hold one."""
    if scan_len == 0:
        return
    tokens, length = words(request.history.span), request.history.length
    first_end = length - (min(scan_len, _HURRIED_SCAN_LEN) if draft.is_hurried else scan_len)
    if request.missing_len:
        first_end = max(first_end, request.missing_len + _SCAN_OVERHANG)
    current = state_of(request).cursor.current
    len_min = current.length + 1 if current.position else 1
    end = scan_for_latest(tokens, length, first_end, len_min, contexts.MATCH_LEN_MAX)
    if end:
        set_copy(current, HISTORY, end, match_len(tokens, end, length, contexts.MATCH_LEN_MAX))
