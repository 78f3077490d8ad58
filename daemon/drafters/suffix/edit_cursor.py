"""Move through the prompt along with a respelled copy of it, and predict the copy's next token."""

from typing import Annotated, Final

from ngramd.daemon.drafters.suffix.edit_model import (
    END,
    Edit,
    EditModel,
    deletion_logit,
    insert,
    predict_insertion,
    prompt_token,
    sigmoid,
    start_edit,
    was_inserted,
)
from ngramd.shm.native.arithmetic import float32
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array
from ngramd.shm.native.structs import Int32, Struct, struct

# Where a predicted token comes from.
KEPT: Final = 0  # It is the prompt's next.
INSERTED: Final = 1
RESUMED: Final = 2  # It is the prompt's next after an edit.
_KINDS: Final = 3

_DELETED_LEN_MAX: Final = 32
_RESUME_DISTANCE_MAX: Final = 12  # An unexpected token is sought this far past an edit's end.
_LEVELS: Final = 9  # The model's probabilities fall into eighths, and one level for the surest.
_SUREST: Final = 0.97
_PRIOR_COUNT: Final = float32(6)  # In its bin, the model's probability counts as this many tokens.
_PROBABILITY_MAX: Final = float32(0.999)


@struct
class _Bin(Struct):
    predicted: Int32
    right: Int32


@struct
class Predictor(Struct):
    """This holds the model, and how often its predictions were right, which calibrates them."""

    model: EditModel
    bins: Annotated[list[_Bin], 2 * _KINDS * _LEVELS]


@struct
class EditCursor(Struct):
    edit: Edit  # Between edits, `start` and `end` are both the position of the next token.
    end_probability: float  # The probability that the edit's `end` is right.
    # The rest describe the prediction.
    probability: float
    token: int  # It is negative if there is none.
    kind: Int32
    bin: Int32
    starts_edit: bool  # It is the first token of an edit that the model foresees.


@kernel
def place_cursor(
    cursor: EditCursor, predictor: Predictor, prompt: Int32Array, position: int
) -> None:
    """Put the cursor just after a kept token, which is the one before `position`."""
    start_edit(cursor.edit, position, position)
    _predict(cursor, predictor, prompt, False)


@kernel
def follow_edits(cursor: EditCursor, predictor: Predictor, prompt: Int32Array, token: int) -> None:
    """Move the cursor past the copy's next token."""
    edit, is_missed = cursor.edit, token != cursor.token
    if is_missed:
        position = _find_kept(cursor, predictor.model, prompt, token)
    else:
        position = 0 if cursor.kind == INSERTED else edit.end + 1
    if position:
        start_edit(edit, position, position)
    else:
        insert(edit, token)
    _predict(cursor, predictor, prompt, is_missed)


@kernel
def score_prediction(cursor: EditCursor, predictor: Predictor, token: int) -> bool:
    """Count the prediction against the real next token, and return whether it was right."""
    counts, is_right = predictor.bins[cursor.bin], token == cursor.token
    counts.predicted += 1
    counts.right += is_right
    return is_right


@kernel
def _predict(cursor: EditCursor, predictor: Predictor, prompt: Int32Array, is_missed: bool) -> None:
    edit, model, probability = cursor.edit, predictor.model, float32(1)
    cursor.starts_edit = False
    if edit.start == edit.end:
        logit = deletion_logit(model, prompt, edit.start, False)
        probability = sigmoid(abs(logit))
        if logit > 0:
            cursor.starts_edit = True
            _open_edit(cursor, model, prompt)
    cursor.token, cursor.kind = prompt_token(prompt, edit.end), KEPT
    if edit.start < edit.end:
        token, share = predict_insertion(model, prompt, edit)
        if token == END:
            cursor.kind, probability = RESUMED, probability * share * cursor.end_probability
        else:
            cursor.kind, cursor.token, probability = INSERTED, token, probability * share
    level = _LEVELS - 1 if probability > _SUREST else int(probability * (_LEVELS - 1))
    cursor.bin = (is_missed * _KINDS + cursor.kind) * _LEVELS + level
    counts = predictor.bins[cursor.bin]
    right = float32(counts.right) + _PRIOR_COUNT * probability
    cursor.probability = min(right / (float32(counts.predicted) + _PRIOR_COUNT), _PROBABILITY_MAX)


@kernel
def _open_edit(cursor: EditCursor, model: EditModel, prompt: Int32Array) -> None:
    """Delete the next token, and those after it that are likely deleted too."""
    edit, probability = cursor.edit, float32(1)
    for _ in range(_DELETED_LEN_MAX):
        edit.end += 1
        logit = deletion_logit(model, prompt, edit.end, True)
        probability *= sigmoid(abs(logit))
        if logit <= 0:
            break
    cursor.end_probability = probability


@kernel
def _find_kept(cursor: EditCursor, model: EditModel, prompt: Int32Array, token: int) -> int:
    """Return the position after an unexpected token in the prompt, or 0 if it seems inserted."""
    edit = cursor.edit
    if edit.start == edit.end:
        _open_edit(cursor, model, prompt)
    if token == prompt_token(prompt, edit.end):
        return edit.end + 1
    if edit.inserted_len == 0 and token == prompt_token(prompt, edit.start):
        return edit.start + 1
    if not was_inserted(model, token):
        for position in range(edit.start + 1, edit.end + _RESUME_DISTANCE_MAX):
            if token == prompt_token(prompt, position):
                return position + 1
    return 0
