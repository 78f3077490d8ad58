"""A client's private memory, shared by its Python and its compiled halves."""

from typing import Annotated, Final

from ngramd.shm.limits import REQUESTS_MAX, WORKERS_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.cpython import PyBuffer
from ngramd.shm.native.structs import Struct, struct
from ngramd.shm.native.token_buffer import TokenBuffer, release
from ngramd.shm.wire.lane import Port

NO_ROW: Final = -1

# Phases.
IDLE: Final = 0
SUBMITTED: Final = 1
CLOSED: Final = 2

# The drafts of a step are packed as: batch, k, each row's length, each row's k tokens, and, if
# any request may have them, each row's k confidences.
PACKED_HEADER_WORDS: Final = 2


@struct
class Request(Struct):
    """One slot. A handle is a serial number times REQUESTS_MAX, plus the slot."""

    handle: int  # 0 when the slot is free.
    worker: int
    last_step: int
    history: TokenBuffer  # Its latest draft lies just past its end, to count what is accepted.
    draft_len: int
    epoch: int  # The lane's when it was opened. Under any other, the worker knows nothing.
    sent: int  # Tokens of the history that were sent under that epoch.
    max_model_len: int
    vocab_size: int
    stop_tokens: TokenBuffer
    load: int  # What it counts for in the placement.
    is_suffix: bool
    lookup_min: int
    lookup_max: int
    latest: int
    prompt_len: int  # With the prediction, which lies before the prompt in `history`.
    stored_len: int  # A worker has had the tokens up to here, so they must not be stored again.
    min_confidence: int
    has_prediction: bool
    namespace: TokenBuffer  # See `namespace_words`.
    finish_owed: int  # A bit for each worker that still holds a former request in this slot.


@struct
class Row(Struct):
    """One request of the current step."""

    handle: int
    worker: int
    new_tokens: int
    next_row: int  # On the same lane.
    awaited: bool


@struct
class Lane(Struct):
    port: Port
    epoch: int  # 0 until the lane is first used.
    is_open: bool  # The worker has agreed to the epoch.
    is_stuck: bool  # Nothing has moved for so long that it should start over.
    is_behind: bool  # It missed a deadline, and is sent nothing until it has caught up.
    first_row: int
    last_row: int
    unasked_row: int
    rows_awaited: int
    asks_in_flight: int
    # The slots that may have something unsent.
    backlog_start: int
    backlog_stop: int


@struct
class ClientState(Struct):
    phase: int
    block: int  # The address of our Seat.
    workers: int
    slots_used: int  # No slot from here on was ever taken.
    wait_ns_max: int  # For one step.
    is_patient: bool  # It waits for lanes that are behind, too.
    has_confidences: bool  # It has opened a `suffix` request.

    cpu: int
    step: int
    batch: int
    k: int
    rows_awaited: int
    rows_missed: int
    accepted_tokens: int
    submit_ns: int  # Spent in `submit`.
    began_ns: int  # As if `collect` had come straight after `submit`. 0 until it comes.
    deadline_ns: int
    nap_ticket: int
    nap_ns: int
    refused_row: int
    packed_drafts: TokenBuffer
    array: PyBuffer

    lanes: Annotated[list[Lane], WORKERS_MAX]
    rows: Annotated[list[Row], REQUESTS_MAX]
    requests: Annotated[list[Request], REQUESTS_MAX]


@kernel
def release_buffers(request: Request) -> None:
    release(request.history)
    release(request.stop_tokens)
    release(request.namespace)
