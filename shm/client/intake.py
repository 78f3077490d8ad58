"""Take a step's arguments into the histories: all of them, or none.

Only the common forms are read here. For any other, `Client` converts the arguments or raises.
"""

from typing import Final

import numpy as np

from ngramd.shm.client.state import IDLE, PACKED_HEADER_WORDS, ClientState, Request
from ngramd.shm.limits import (
    DRAFT_LEN_MAX,
    HISTORY_LEN_MAX,
    PADDING,
    REQUESTS_MAX,
    TOKEN_MAX,
    TOKEN_MIN,
)
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.cpython import (
    NOT_AN_INT,
    PyBuffer,
    is_list,
    list_item,
    list_size,
    read_int,
    release_buffer,
    try_get_buffer,
)
from ngramd.shm.native.memory import address_of, read_at, words
from ngramd.shm.native.token_buffer import TokenBuffer, reserve

ACCEPTED: Final = 0
UNCOMMON_FORM: Final = 1
WRONG_PHASE: Final = 2
UNKNOWN_HANDLE: Final = 3
REPEATED_HANDLE: Final = 4
TOKEN_AFTER_PADDING: Final = 5
HISTORY_TOO_LONG: Final = 6
OUT_OF_MEMORY: Final = 7

_SIGNED_FORMATS: Final = (ord("i"), ord("l"), ord("q"))


@kernel
def take_step(state: ClientState, handles: int, new_tokens: int, k: int) -> int:
    """Return ACCEPTED, or the reason why nothing was changed."""
    if state.phase != IDLE:
        return WRONG_PHASE
    if not is_list(handles) or not 0 <= k <= DRAFT_LEN_MAX:
        return UNCOMMON_FORM
    state.step += 1
    state.batch = list_size(handles)
    state.k = k
    state.accepted_tokens = 0
    if is_list(new_tokens):
        if list_size(new_tokens) != state.batch:
            return UNCOMMON_FORM
        return _take_rows(state, handles, new_tokens)
    if not try_get_buffer(new_tokens, address_of(state.array)):
        return UNCOMMON_FORM
    verdict = UNCOMMON_FORM
    if _is_token_matrix(state.array, state.batch):
        verdict = _take_rows(state, handles, 0)
    release_buffer(address_of(state.array))
    return verdict


@kernel
def _take_rows(state: ClientState, handles: int, lists: int) -> int:
    """Read the rows from `lists`, or from `state.array` if that is 0."""
    for index in range(state.batch):
        state.refused_row = index
        handle = read_int(list_item(handles, index))
        if handle == NOT_AN_INT:
            return UNCOMMON_FORM
        request = state.requests[handle & (REQUESTS_MAX - 1)]
        if handle == 0 or request.handle != handle:
            return UNKNOWN_HANDLE
        if request.last_step == state.step:
            return REPEATED_HANDLE
        request.last_step = state.step
        if lists:
            count = _stage_list(state, request, list_item(lists, index))
        else:
            count = _stage_array_row(state, request, index)
        request.draft_len = 0
        if count < 0:
            return -count
        row = state.rows[index]
        row.handle = handle
        row.worker = request.worker
        row.new_tokens = count
    if not reserve(state.packed_drafts, PACKED_HEADER_WORDS + state.batch * (2 * state.k + 1)):
        return OUT_OF_MEMORY
    for index in range(state.batch):
        row = state.rows[index]
        state.requests[row.handle & (REQUESTS_MAX - 1)].history.length += row.new_tokens
    return ACCEPTED


@kernel
def _stage_list(state: ClientState, request: Request, tokens: int) -> int:
    """Put a row just past the history's end. Return its length, or minus a refusal."""
    if not is_list(tokens):
        return -UNCOMMON_FORM
    count: int = list_size(tokens)
    while count and read_int(list_item(tokens, count - 1)) == PADDING:
        count -= 1
    verdict = _make_room(request.history, count, state.k)
    for index in range(count):
        if verdict != ACCEPTED:
            break
        verdict = _stage_token(state, request, index, read_int(list_item(tokens, index)))
    return count if verdict == ACCEPTED else -verdict


@kernel
def _stage_array_row(state: ClientState, request: Request, row: int) -> int:
    """As `_stage_list`."""
    array = state.array
    first = array.data + row * read_at(np.int64, array.strides)
    stride = read_at(np.int64, array.strides + 8)
    count: int = read_at(np.int64, array.shape + 8)
    while count and _read_item(array, first + (count - 1) * stride) == PADDING:
        count -= 1
    verdict = _make_room(request.history, count, state.k)
    for index in range(count):
        if verdict != ACCEPTED:
            break
        verdict = _stage_token(state, request, index, _read_item(array, first + index * stride))
    return count if verdict == ACCEPTED else -verdict


@kernel
def _make_room(history: TokenBuffer, count: int, k: int) -> int:
    if history.length + count > HISTORY_LEN_MAX:
        return HISTORY_TOO_LONG
    return ACCEPTED if reserve(history, history.length + count + k) else OUT_OF_MEMORY


@kernel
def _stage_token(state: ClientState, request: Request, index: int, token: int) -> int:
    if not TOKEN_MIN <= token <= TOKEN_MAX:
        return UNCOMMON_FORM
    if token == PADDING:
        return TOKEN_AFTER_PADDING
    tokens, position = words(request.history.span), request.history.length + index
    if index < request.draft_len and tokens[position] == token:
        state.accepted_tokens += 1
    else:
        request.draft_len = 0
    tokens[position] = token
    return ACCEPTED


@kernel
def _is_token_matrix(array: PyBuffer, batch: int) -> bool:
    """Whether it has `batch` rows of int32 or int64, in this machine's byte order."""
    if array.dimensions != 2 or array.strides == 0 or array.format == 0:
        return False
    return bool(
        read_at(np.int64, array.shape) == batch
        and read_at(np.int8, array.format) in _SIGNED_FORMATS
        and read_at(np.int8, array.format + 1) == 0
    )


@kernel
def _read_item(array: PyBuffer, address: int) -> int:
    item: int = read_at(np.int32, address) if array.item_bytes == 4 else read_at(np.int64, address)
    return item
