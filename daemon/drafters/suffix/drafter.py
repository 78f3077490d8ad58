"""Implement the `Drafter` interface with `drafting.py`, `indexing.py` and `respelling.py`."""

from typing import Annotated, Final

from ngramd.daemon.corpus.index.contexts import LEAD_LEN
from ngramd.daemon.corpus.index.counting import CountScratch
from ngramd.daemon.corpus.index.table import Bucket
from ngramd.daemon.corpus.store.layout import CorpusMemory
from ngramd.daemon.drafters.interface import GROUP_LEN_MAX, Drafter, Request, Turn, options_layout
from ngramd.daemon.drafters.suffix import indexing, respelling
from ngramd.daemon.drafters.suffix.alignment import Alignment
from ngramd.daemon.drafters.suffix.cursor import set_copy
from ngramd.daemon.drafters.suffix.drafting import Draft, State, advance, set_up, state_of
from ngramd.daemon.drafters.suffix.scorer import Scorer, load_weights, read_weights
from ngramd.daemon.drafters.suffix.sources import HISTORY
from ngramd.daemon.drafters.suffix.tree import node_at
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import copy_struct, copy_words, struct_at, words
from ngramd.shm.native.structs import Struct, allocate, struct
from ngramd.shm.wire.records import TREE_DRAFT, Reply

_PREDICTION_TRUST: Final = 16  # A prediction starts out as good as a copy of this length.
_OPTIONS: Final = options_layout("suffix")


@struct
class Workspace(Struct):
    scorers: Annotated[list[Scorer], 2]  # For chains and trees. They go first, to be aligned.
    empty_bucket: Bucket
    drafts: Annotated[list[Draft], GROUP_LEN_MAX]
    count_scratch: CountScratch
    scratch_request: Request  # This and `turn` are for `_warm_cache`.
    turn: Turn
    alignment: Alignment


@kernel
def _open(request: Request, options_address: int) -> bool:
    state = state_of(request)
    state.index.settled_len = request.prompt_len
    options = struct_at(_OPTIONS, options_address)
    state.min_confidence, state.wants_trees = options.min_confidence, options.tree
    if request.has_prediction:
        set_copy(state.cursor.current, HISTORY, 1, _PREDICTION_TRUST)
    return not (request.has_prediction and request.missing_len)


@kernel
def _prepare(request: Request, turn: Turn) -> bool:
    space = struct_at(Workspace, request.workspace)
    draft = space.drafts[turn.index]
    if turn.prepare_calls:
        return advance(draft, request, space.scorers[int(draft.is_tree)])
    set_up(draft, request, turn, space.empty_bucket)
    return True


@kernel
def _draft(request: Request, turn: Turn, reply: Reply) -> int:
    while _prepare(request, turn):
        turn.prepare_calls += 1
    draft: Draft = struct_at(Workspace, request.workspace).drafts[turn.index]
    length, state = request.history.length, state_of(request)
    respelling.note_step(state.respelling, length, request.prompt_len, draft.new_len, draft.shift)
    if draft.is_tree:
        reply.kind = TREE_DRAFT
        for index in range(draft.tree.size):
            node = node_at(draft.tree, index)
            reply.tokens[index], reply.confidences[index] = node.token, node.confidence
            reply.parents[index] = node.parent
        return draft.tree.size
    copy_words(draft.window.tokens, LEAD_LEN, reply.tokens, 0, draft.length)
    copy_words(draft.confidences, 0, reply.confidences, 0, draft.length)
    return draft.length


@kernel
def _warm_cache(request: Request, k: int) -> None:
    """Draft for a copy of the request, which loads the code, the weights and the matched text."""
    space = struct_at(Workspace, request.workspace)
    copy_struct(space.scratch_request, request)
    turn = space.turn
    turn.k, turn.index, turn.prepare_calls = k, (turn.index + 1) % GROUP_LEN_MAX, 0
    while _prepare(space.scratch_request, turn):
        turn.prepare_calls += 1


@kernel
def _has_work(request: Request) -> bool:
    """Return whether to work now. Indexing begins at the first token, which must have arrived."""
    is_worth_counting = indexing.is_worth_counting(state_of(request).index, request.history.length)
    return request.missing_len == 0 and (is_worth_counting or _unlearned_len(request) > 0)


@kernel
def _unlearned_len(request: Request) -> int:
    state = state_of(request)
    return respelling.unlearned_len(state.respelling, state.index.settled_len)


@kernel
def _lag(request: Request) -> int:
    uncounted_len = indexing.uncounted_len(state_of(request).index, request.history.length)
    return 0 if request.missing_len else max(uncounted_len, _unlearned_len(request))


@kernel
def _work(request: Request, granted_bytes: int) -> int:
    state, space = state_of(request), struct_at(Workspace, request.workspace)
    index, history = state.index, request.history
    is_learning, scratch = _unlearned_len(request) > 0, space.count_scratch
    # Learning does not wait for a part of a slice, as counting that early would change drafts.
    if not is_learning or indexing.is_worth_counting(index, history.length):
        wanted = indexing.extend_table(index, scratch, history, request.planned_len, granted_bytes)
        if not is_learning or indexing.is_worth_counting(index, history.length):
            return wanted
    settled, prompt_len = words(history.span)[: index.settled_len], request.prompt_len
    return respelling.learn_slice(
        state.respelling, space.alignment, settled, prompt_len, granted_bytes
    )


@kernel
def _size_bytes(request: Request) -> int:
    state = state_of(request)
    return indexing.index_bytes(state.index) + respelling.learner_bytes(state.respelling)


@kernel
def _free(request: Request) -> None:
    indexing.drop_table(state_of(request).index)
    respelling.drop_learner(state_of(request).respelling)


def new_workspace(corpus: CorpusMemory) -> Workspace:
    space = allocate(Workspace)
    for draft in space.drafts:
        draft.sources.corpus = corpus.view()
    return space


def _new_fitted_workspace(corpus: CorpusMemory) -> Workspace:
    space = new_workspace(corpus)
    for for_trees in (False, True):
        load_weights(space.scorers[for_trees], read_weights(for_trees))
    return space


DRAFTER: Final = Drafter(
    State,
    _open,
    _draft,
    prepare=_prepare,
    warm_cache=_warm_cache,
    has_work=_has_work,
    lag=_lag,
    work=_work,
    size_bytes=_size_bytes,
    free=_free,
    new_workspace=_new_fitted_workspace,
)
