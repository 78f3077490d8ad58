"""Align a few of a response's tokens with the prompt, by the Viterbi algorithm.

Each of the response's tokens was either kept from the prompt or inserted. A path's cost is its
negative log probability under the edit model. An edit's insertions come before its deletions.
"""

from typing import Annotated, Final

import numpy as np

from ngramd.daemon.drafters.suffix.edit_model import EditModel, deletion_logit, was_inserted
from ngramd.shm.native.arithmetic import exponential, float32
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array
from ngramd.shm.native.structs import Int32, Struct, struct

TOKENS_MAX: Final = 64
WINDOW_LEN_MAX: Final = 128
NOT_KEPT: Final = -1
NEW_INSERTION_COST: Final = float32(5)
KNOWN_INSERTION_COST: Final = float32(3)
# Within a run of spaces an edit may lie anywhere. Near ties go to the earliest place, so that the
# model is always taught the same one.
TIE_MARGIN: Final = float32(0.5)
_UNREACHED: Final = float32(1e9)
_NO_CELL: Final = -1


@struct
class _Path(Struct):
    cost: float
    last_kept: Int32  # A cell, which is a token's index * WINDOW_LEN_MAX + its offset, or _NO_CELL.


@struct
class _Column(Struct):
    """This holds the costs at one offset in the window, and the best paths that end before it."""

    keep: float
    start_edit: float
    extend_edit: float
    end_edit: float
    kept: _Path  # Its last token was kept.
    editing: _Path  # Its last token was inserted, by an edit that starts here.


@struct
class Alignment(Struct):
    positions: Annotated[list[Int32], TOKENS_MAX]  # Each token's in the prompt, or NOT_KEPT.
    # Scratch.
    columns: Annotated[list[_Column], WINDOW_LEN_MAX + 1]
    earlier_cells: Annotated[list[Int32], TOKENS_MAX * WINDOW_LEN_MAX]


@kernel
def align(
    alignment: Alignment,
    model: EditModel,
    prompt: Int32Array,
    start: int,
    window_len: int,
    tokens: Int32Array,
) -> None:
    """Find the cheapest path for up to TOKENS_MAX tokens that begins at `start` in the prompt."""
    window = prompt[start : start + min(window_len, WINDOW_LEN_MAX)]
    for offset in range(len(window) + 1):
        column, position = alignment.columns[offset], start + offset
        column.keep, column.start_edit = _costs(deletion_logit(model, prompt, position, False))
        column.end_edit, column.extend_edit = _costs(deletion_logit(model, prompt, position, True))
        _set_path(column.kept, _UNREACHED if offset else float32(0), _NO_CELL)
        _set_path(column.editing, _UNREACHED, _NO_CELL)
    for index in range(len(tokens)):
        is_known = was_inserted(model, tokens[index])
        insertion_cost = KNOWN_INSERTION_COST if is_known else NEW_INSERTION_COST
        _extend_paths(alignment, window, index, tokens[index], insertion_cost)
        alignment.positions[index] = NOT_KEPT
    best = alignment.columns[0].editing
    for offset in range(len(window) + 1):
        for path in alignment.columns[offset].kept, alignment.columns[offset].editing:
            best = path if path.cost < best.cost else best
    cell = best.last_kept
    while cell != _NO_CELL:
        alignment.positions[cell // WINDOW_LEN_MAX] = start + cell % WINDOW_LEN_MAX
        cell = alignment.earlier_cells[cell]


@kernel
def _extend_paths(
    alignment: Alignment, window: Int32Array, index: int, token: int, insertion_cost: float
) -> None:
    """Extend all paths by one token."""
    deleting_cost, deleting_cell = _UNREACHED, _NO_CELL  # The best that has deleted up to here.
    kept_cost, kept_cell = _UNREACHED, _NO_CELL  # The best that has just kept the token.
    for offset in range(len(window) + 1):
        column = alignment.columns[np.uint64(offset)]
        cost, cell, editing = column.kept.cost, column.kept.last_kept, column.editing
        _set_path(column.kept, kept_cost, kept_cell)
        kept_cost = _UNREACHED
        if offset < len(window) and window[np.uint64(offset)] == token:
            copying, resuming = cost + column.keep, deleting_cost + column.end_edit
            is_copying = copying < resuming + TIE_MARGIN
            kept_cost = copying if is_copying else resuming
            kept_cell = index * WINDOW_LEN_MAX + offset
            alignment.earlier_cells[kept_cell] = cell if is_copying else deleting_cell
        if cost + column.start_edit < editing.cost:
            _set_path(editing, cost + column.start_edit, cell)
        deleting_cost += column.extend_edit
        if editing.cost < deleting_cost:
            deleting_cost, deleting_cell = editing.cost, editing.last_kept
        editing.cost += insertion_cost


@kernel
def _set_path(path: _Path, cost: float, last_kept: int) -> None:
    path.cost, path.last_kept = cost, last_kept


@kernel
def _costs(logit: float) -> tuple[float, float]:
    """Return the costs of keeping and of deleting a token, from its log odds of deletion."""
    odds = exponential(-abs(logit))
    likelier = odds * (float32(1) - float32(0.307) * odds)  # This is log(1 + odds), within 0.02.
    return likelier + max(logit, float32(0)), likelier + max(-logit, float32(0))
