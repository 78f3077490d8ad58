"""Notice that a response copies the prompt in another spelling, and learn that spelling.

A copy that is interrupted twice in the same way may be respelled. From there on, each step's tokens
are aligned with the prompt after its reply, and the edit model learns from the alignment. What is
learned depends only on the steps, so a draft does not depend on timing.
"""

from typing import Final

from ngramd.daemon.drafters.matching import VECTOR_LEN, match_len, scan_between
from ngramd.daemon.drafters.suffix.alignment import NOT_KEPT, TOKENS_MAX, Alignment, align
from ngramd.daemon.drafters.suffix.edit_cursor import (
    EditCursor,
    Predictor,
    follow_edits,
    place_cursor,
    score_prediction,
)
from ngramd.daemon.drafters.suffix.edit_model import (
    END,
    NO_TOKEN,
    Edit,
    insert,
    learn_deletion,
    learn_insertion,
    prompt_token,
    start_edit,
)
from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.native.compiler import inlined_kernel, kernel
from ngramd.shm.native.libc import calloc, explicit_bzero, free
from ngramd.shm.native.memory import Int32Array, address_of, copy_struct, size_of, struct_at
from ngramd.shm.native.structs import Int32, Struct, struct

# A request's phases.
_WATCHING: Final = 0
_SEEKING: Final = 1  # A respelled copy was lost, so the next copy is taken to continue it.
_STARTING: Final = 2
_TRYING: Final = 3  # The model learns, but is not drafted from yet.
_CONFIRMED: Final = 4  # The model has foreseen an edit.

_COPY_LEN_MIN: Final = 3  # A shorter match is no sign of a copy.
_COPY_LEN_MAX: Final = 48  # The start of a longer copy is not sought.
_JUMP_LEN_MIN: Final = 6  # A shorter copy does not draw the cursor away.
_GAP_MAX: Final = 96  # Two copies that begin further apart are unrelated.
_SLICE_LEN: Final = 16
_LAG_MAX: Final = DRAFT_LEN_MAX + 1  # No step brings more tokens.
_HURRIED_LAG_MAX: Final = 40  # A hurried draft does not wait for learning, which may fall behind.
_LOOKAHEAD_LEN: Final = 32  # The alignment may go this far past where the copy is thought to be.
_UNSURE_LEN_MAX: Final = 32  # An alignment is taken as final after this many more tokens.
_MISS_DOUBT: Final = 2  # A miss adds this much doubt, and a hit takes away 1.
_DOUBT_MAX: Final = 44  # With more, the copy is taken to be lost.
# Learning ends after this many tokens in which the model has foreseen no edit.
_TRYING_LEN_MAX: Final = 96
_CONFIRMED_LEN_MAX: Final = 192


@struct
class Respelling(Struct):
    """Each request keeps this. Few need a `Learner`, so that is allocated when one does."""

    learner: int  # An address, or 0.
    phase: Int32
    # Until learning starts, these two are just past the last copy's first token.
    length: Int32  # The learner has followed the history up to here.
    position: Int32  # It is in the prompt, or 0 if there was no copy.
    shift: Int32  # The last draft copied from this far before itself, or 0.
    copy_end: Int32  # Where the last step's accepted tokens may end in the prompt, or 0.
    is_unwatched: bool  # Those tokens may be a copy, and `_watch` has not seen them.


@struct
class Learner(Struct):
    predictor: Predictor
    cursor: EditCursor  # It is at the `Respelling`'s length.
    # The model has learned from the prompt and the history up to these two aligned positions.
    learned_position: int
    learned_len: int
    missed_len: int  # The cursor has predicted every token from here on.
    doubt: int
    stop_len: int  # Learning ends here, unless an edit is foreseen first.
    edit: Edit  # Scratch.


@inlined_kernel
def note_step(
    respelling: Respelling, history_len: int, prompt_len: int, new_len: int, shift: int
) -> None:
    """Keep what `learn_slice` needs of a step, with the `shift` of the draft that answers it."""
    position = history_len - 1 - respelling.shift  # The step's last token was not drafted.
    respelling.copy_end = position if 0 < position < prompt_len < history_len else 0
    respelling.is_unwatched = new_len >= _COPY_LEN_MIN and history_len > prompt_len
    respelling.shift = shift


@kernel
def _watch(respelling: Respelling, history: Int32Array, prompt_len: int) -> None:
    """Find where the step's tokens were copied from. Start learning if that looks respelled."""
    position, end = int(respelling.copy_end), len(history) - 1
    matched = match_len(history, position, end, _COPY_LEN_MAX)
    if respelling.position and end - respelling.length <= _GAP_MAX and matched < _COPY_LEN_MAX:
        # In text that repeats, a draft often copies from another place than the one that goes on.
        stop = min(respelling.position + 2 * (end - respelling.length) + VECTOR_LEN, prompt_len)
        len_min = max(matched, _COPY_LEN_MIN)
        near = scan_between(history, end, respelling.position, stop, len_min, _COPY_LEN_MAX)
        if near:
            position, matched = near, match_len(history, near, end, _COPY_LEN_MAX)
    if not _COPY_LEN_MIN <= matched < min(_COPY_LEN_MAX, position - 1, end - prompt_len):
        return
    position, length = position - matched + 1, end - matched + 1
    if respelling.phase == _WATCHING and _follows_like_edit(respelling, history, position, length):
        respelling.phase = _STARTING
    else:
        respelling.position, respelling.length = position, length
        respelling.phase = _STARTING if respelling.phase == _SEEKING else _WATCHING


@kernel
def _follows_like_edit(
    respelling: Respelling, history: Int32Array, position: int, length: int
) -> bool:
    """Return whether a copy is just past the last one, and the edits before them end alike.

    The second condition spares most one-off edits and paraphrases the cost of learning.
    """
    advance, growth = position - respelling.position, length - respelling.length
    if not (respelling.position and 0 < advance <= _GAP_MAX and 0 < growth <= _GAP_MAX):
        return False
    for back in 2, 3:  # Each copy's first token is 1 back.
        if history[position - back] == history[respelling.position - back]:
            return True
        if history[length - back] == history[respelling.length - back]:
            return True
    return False


@inlined_kernel
def catch_up(
    respelling: Respelling,
    cursor: EditCursor,
    history: Int32Array,
    prompt_len: int,
    is_hurried: bool,
) -> int:
    """Put `cursor` at the history's end. Return its `Predictor`'s address, or 0 to do without."""
    lag_max = _HURRIED_LAG_MAX if is_hurried else _LAG_MAX
    if respelling.phase != _CONFIRMED or len(history) - respelling.length > lag_max:
        return 0
    learner = struct_at(Learner, respelling.learner)
    copy_struct(cursor, learner.cursor)
    for token in history[respelling.length :]:
        follow_edits(cursor, learner.predictor, history[:prompt_len], int(token))
    return int(address_of(learner.predictor))


@kernel
def unlearned_len(respelling: Respelling, settled_len: int) -> int:
    """Return how many tokens `learn_slice` has yet to see. Watching a step counts as 1."""
    if respelling.phase < _STARTING:
        return int(respelling.is_unwatched)
    return settled_len - respelling.length


@kernel
def learn_slice(
    respelling: Respelling,
    alignment: Alignment,
    history: Int32Array,
    prompt_len: int,
    granted_bytes: int,
) -> int:
    """Learn from a few more of the history's tokens. Return 0, or the bytes that it needs."""
    prompt, respelling.is_unwatched = history[:prompt_len], False
    if respelling.phase < _STARTING:
        _watch(respelling, history, prompt_len)
        return 0
    if len(history) - respelling.length > _LAG_MAX:
        _stop(respelling, _WATCHING)
        return 0
    if respelling.learner == 0:
        respelling.learner = calloc(1, size_of(Learner)) if size_of(Learner) <= granted_bytes else 0
        if respelling.learner == 0:
            return int(size_of(Learner))
    learner = struct_at(Learner, respelling.learner)
    if respelling.phase == _STARTING:
        respelling.phase, learner.stop_len = _TRYING, len(history) + _TRYING_LEN_MAX
        _restart(respelling, learner, prompt, respelling.position, respelling.length)
    end = min(len(history), respelling.length + _SLICE_LEN)
    _score(respelling, learner, prompt, history[respelling.length : end])
    respelling.length = end
    unsure = history[learner.learned_len : end]
    if learner.doubt > _DOUBT_MAX or len(unsure) > TOKENS_MAX:
        _stop(respelling, _SEEKING if respelling.phase == _CONFIRMED else _WATCHING)
    elif end > learner.stop_len:
        _stop(respelling, _WATCHING)
    else:
        _realign(learner, alignment, prompt, unsure)
        if end == len(history):
            _try_jump(respelling, learner, history, prompt_len)
    return 0


@kernel
def learner_bytes(respelling: Respelling) -> int:
    return size_of(Learner) if respelling.learner else 0


@kernel
def drop_learner(respelling: Respelling) -> None:
    """Zero and free the learner. Its rules hold tokens of a response, which may be forgotten."""
    if respelling.learner:
        explicit_bzero(respelling.learner, size_of(Learner))
        free(respelling.learner)
    respelling.learner = 0
    _stop(respelling, _WATCHING)


@kernel
def _stop(respelling: Respelling, phase: int) -> None:
    """Stop learning. The model stays, as the copy may go on elsewhere."""
    respelling.phase, respelling.position = phase, 0


@kernel
def _restart(
    respelling: Respelling, learner: Learner, prompt: Int32Array, position: int, length: int
) -> None:
    """Go on from where the prompt up to `position` is aligned with the history up to `length`."""
    respelling.length = length
    learner.learned_position, learner.learned_len = position, length
    learner.missed_len = learner.doubt = 0
    place_cursor(learner.cursor, learner.predictor, prompt, position)


@kernel
def _try_jump(
    respelling: Respelling, learner: Learner, history: Int32Array, prompt_len: int
) -> None:
    """Move to the last draft's copy, if the cursor has missed since and has no match as long.

    Code repeats itself, so a cursor in the wrong function may be right too often to seem lost.
    """
    position, end = int(respelling.copy_end), len(history) - 1
    matched = match_len(history, position, end, _COPY_LEN_MAX)
    if matched < _JUMP_LEN_MIN or learner.missed_len <= end - matched:
        return
    here = learner.cursor.edit.start
    first, stop = max(here - _LOOKAHEAD_LEN, 1), min(here + _LOOKAHEAD_LEN, prompt_len)
    if not scan_between(history, end, first, stop, matched - 1, _COPY_LEN_MAX):
        _restart(respelling, learner, history[:prompt_len], position, end)


@kernel
def _score(
    respelling: Respelling, learner: Learner, prompt: Int32Array, tokens: Int32Array
) -> None:
    """Move the cursor past the tokens, and note how well it predicts them."""
    cursor, predictor = learner.cursor, learner.predictor
    for index, token in enumerate(tokens):
        is_right = score_prediction(cursor, predictor, int(token))
        if not is_right:
            learner.missed_len = respelling.length + index + 1
        learner.doubt = max(0, learner.doubt + (-1 if is_right else _MISS_DOUBT))
        if is_right and cursor.starts_edit:
            respelling.phase, learner.stop_len = _CONFIRMED, respelling.length + _CONFIRMED_LEN_MAX
        follow_edits(cursor, predictor, prompt, int(token))


@kernel
def _realign(
    learner: Learner, alignment: Alignment, prompt: Int32Array, tokens: Int32Array
) -> None:
    """Align the tokens not yet learned from, learn from the sure part, and correct the cursor."""
    start, cursor, predictor = learner.learned_position, learner.cursor, learner.predictor
    window_len = cursor.edit.start - start
    if learner.missed_len > learner.learned_len:  # Otherwise the cursor's own path will do.
        window_len = max(window_len, len(tokens)) + _LOOKAHEAD_LEN
    align(alignment, predictor.model, prompt, start, window_len, tokens)
    sure_len = kept_len = 0
    position = start
    for index in range(len(tokens)):
        found = alignment.positions[index]
        if found != NOT_KEPT:
            is_second = index == kept_len and found == position
            is_old = index + _UNSURE_LEN_MAX < len(tokens)
            if is_old or (is_second and _is_distinct(prompt, found)):
                sure_len = index + 1
            position, kept_len = found + 1, index + 1
    _learn(learner, alignment, prompt, tokens[:sure_len])
    place_cursor(cursor, predictor, prompt, position)
    for token in tokens[kept_len:]:
        follow_edits(cursor, predictor, prompt, int(token))


@kernel
def _is_distinct(prompt: Int32Array, position: int) -> bool:
    """Return whether a token differs from its neighbours. A run of spaces aligns in many ways."""
    before, after = prompt_token(prompt, position - 1), prompt_token(prompt, position + 1)
    return before != prompt_token(prompt, position) != after


@kernel
def _learn(learner: Learner, alignment: Alignment, prompt: Int32Array, tokens: Int32Array) -> None:
    """Teach the model these aligned tokens, the last of which was kept."""
    model, edit, first = learner.predictor.model, learner.edit, 0
    for index in range(len(tokens)):
        start, end = learner.learned_position, int(alignment.positions[index])
        if end == NOT_KEPT:
            continue
        for position in range(start, end + 1):
            learn_deletion(model, prompt, position, position > start, position < end)
        if start < end:
            start_edit(edit, start, end)
            for token in tokens[first:index]:
                learn_insertion(model, prompt, edit, max(token, NO_TOKEN))
                insert(edit, int(token))
            learn_insertion(model, prompt, edit, END)
        learner.learned_position, first = end + 1, index + 1
    learner.learned_len += len(tokens)
