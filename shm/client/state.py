"""A client's private memory, and who may write each part.

The caller checks each call against its own few notes, and queues it. All that a worker hears of
belongs to the owner, which is whoever is draining the queue. The two share only the queue, and the
step that is in it.
"""

from typing import Annotated, Final

from ngramd.shm.client.governor.calibration import Calibration
from ngramd.shm.client.governor.costs import Costs
from ngramd.shm.limits import DRAFT_LEN_MAX, REQUESTS_MAX, WORKERS_MAX
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.cpython import PyBuffer
from ngramd.shm.native.structs import Float64, Int32, Struct, struct
from ngramd.shm.native.token_buffer import TokenBuffer
from ngramd.shm.wire.lane import Port
from ngramd.shm.wire.layout import NAMED_COUNTERS_MAX
from ngramd.shm.wire.records import Received

CALLS_MAX: Final = 4096  # Those of two steps may wait behind an async step.
NO_ROW: Final = -1
SLOT_MASK: Final = REQUESTS_MAX - 1  # A handle is a serial number times REQUESTS_MAX, plus a slot.

# The kinds of call, with their arguments.
OPEN_CALL: Final = 1  # The address of a Request on the C heap, which the owner takes over.
STEP_CALL: Final = 2  # The address of a Step.
FINISH_CALL: Final = 3  # A handle.
ATTACH_CALL: Final = 4  # The address of a Seating.
GREET_CALL: Final = 5  # Open the lanes now, and count those that are.
ABANDON_CALL: Final = 6  # End the step with the drafts that it has.
CLOSE_CALL: Final = 7  # The address of the Step, whose buffers are freed too.
CHUNK_CALL: Final = 8  # The address of a Piece on the C heap, which the owner frees.
ASYNC_STEP_CALL: Final = 9  # The address of an AsyncStep. Only `run_async_step` carries it out.
FLUSH_CALL: Final = 10  # Send what is owed, in place of a step.
FINISH_SHARING_CALL: Final = 11  # Finish every request whose response joins the corpus.

WAS_LATE: Final = 1
WAS_SHED: Final = 2

# What the governor does. Each mode includes the one before.
UNGOVERNED: Final = 0
CALIBRATES: Final = 1
TRIMS: Final = 2


@struct
class Call(Struct):
    kind: int
    argument: int


@struct
class Queue(Struct):
    pushed: int  # The caller writes.
    last_async_step: int  # Its position. The caller writes.
    done: int  # The owner writes.
    passed: int  # No async step before this position is still to be run.
    calls: Annotated[list[Call], CALLS_MAX]


@struct
class SlotState(Struct):
    """The caller's notes on one slot."""

    handle: int  # 0 when the slot is free.
    history_len: int
    missing_len: int  # The history's tokens before this are still the lender's.
    last_step: int


@struct
class Caller(Struct):
    is_closed: bool
    has_step: bool  # One was queued, and its drafts have not been handed over.
    has_borrowed: bool  # So `Client` has work to do after each step.
    sections: int  # Of the drafts: the most that any of its requests has needed.
    status: int  # Of the last `calls.propose`.
    refused_row: int
    slots_used: int  # No slot from here on was ever taken.
    free_count: int
    array: PyBuffer
    slots: Annotated[list[SlotState], REQUESTS_MAX]
    free_slots: Annotated[list[Int32], REQUESTS_MAX]


@struct
class Row(Struct):
    """One request of a step. The caller fills the first three."""

    handle: int
    first_token: int  # In the step's `new_tokens`.
    token_count: Int32
    place: Int32  # In its async step, if it has one.
    worker: Int32
    next_row: Int32  # On the same lane.
    accepted: Int32  # Of its last draft.
    fate: Int32  # WAS_LATE, WAS_SHED or 0.
    is_awaited: bool
    asked_epoch: int


@struct
class Step(Struct):
    """The caller fills it, the owner has it until it `is_over`, and then the caller reads it."""

    number: int
    batch: int
    k: int
    sections: int  # See `drafts.py`.
    called_ns: int
    new_tokens: TokenBuffer
    packed_drafts: TokenBuffer  # See `drafts.py`.
    asked_k: int  # Less than k while the governor rests.
    confidence_min: int  # See `pack_budget`.
    is_over: int
    rows_missed: int
    rows_hurried: int
    rows_shed: int  # Not asked for, for lack of time.
    rows_refused: int  # Their histories found no memory.
    late_workers: int  # A bit for each that was waited for in vain.
    workers_wanted: int  # Not 0 in the one step that finds an overload to be lasting.
    rows: Annotated[list[Row], REQUESTS_MAX]


@struct
class Request(Struct):
    handle: int  # 0 when the slot is free.
    # Its latest guess lies just past its end. See `histories.py`.
    history: TokenBuffer
    draft_len: int  # So much of the guess was handed over.
    guess_len: int  # A chain's is 0 unless it is governed.
    last_step: int  # The governor's count, after the request's last step.
    worker: int
    epoch: int  # The lane's when it was opened. Under any other, the worker must be told again.
    sent: int  # The tokens that were sent under that epoch end here.
    first_sent: int  # They start here.
    missing_len: int  # The tokens before this have not been handed to us yet.
    max_model_len: int
    vocab_size: int
    draft_len_max: int
    end_len: int  # The response ends where the history is this long. 0 if it knows no end.
    stop_tokens: TokenBuffer
    banned_tokens: TokenBuffer  # With the end tokens.
    end_tokens: TokenBuffer
    is_out_of_sync: bool  # An async step found its history to differ from the engine's.
    is_refused: bool  # Its history found no memory, so it is drafted for no more.
    is_lost: bool  # Its worker found none.
    shares: bool  # Its response joins the corpus.
    takes_chunks: bool
    wants_trees: bool
    prompt_len: int  # With the prediction, which lies before the prompt in `history`.
    fence_len: int  # Of that prediction, with its fences.
    encoded_options: TokenBuffer  # See `encode_options`.
    counters: int  # Its namespace's number among the segment's,
    counters_key: int  # while that has this key.
    load: int


@struct
class Chunk(Struct):
    """The tokens just before those that a request's history has."""

    handle: int
    tokens: TokenBuffer


@struct
class UnackedResponse(Struct):
    """On the C heap: the response of a request that has ended. See `unacked.py`."""

    next: int  # An address, or 0.
    encoded_options: TokenBuffer
    tokens: TokenBuffer
    sent_len: int
    end: int  # The ring's position after its COMPLETE.


@struct
class ResponseQueue(Struct):
    first: int  # Addresses, or 0.
    last: int


@struct
class UnackedQueues(Struct):
    sent: ResponseQueue
    owed: ResponseQueue


@struct
class SlotRange(Struct):
    start: int
    stop: int


@struct
class SlotAddresses(Struct):
    """Where a client's seat and lanes lie in a segment."""

    client_slot: int  # The address of a Seat.
    workers: int
    first_worker: int
    lock_fd: int  # To ask whether the daemon lives.
    engines: int  # The addresses of Tallies.
    namespaces: int
    engine_name: Namespace
    ports: Annotated[list[Port], WORKERS_MAX]


@struct
class Lane(Struct):
    port: Port
    worker: int
    epoch: int  # 0 until the lane is first used.
    is_open: bool  # The worker has agreed to the epoch.
    is_stuck: bool  # Nothing has moved for so long that it should start over.
    is_behind: bool  # It missed a deadline, and is asked nothing until it has caught up,
    behind_until: int  # by reading up to this position.
    first_row: int
    last_row: int
    unasked_row: int  # No row before this one is left to ask for.
    rows_awaited: int
    asks_in_flight: int
    backlog: SlotRange  # Those that may have something unsent,
    owed_chunks: SlotRange  # or the start of a history.
    load: int  # Of its open requests.
    # Of this step's rows. A hurried one has less load.
    rows_asked: int
    load_asked: int
    load_unasked: int
    done_ns: int  # How far into the step its last reply came.
    pace_ns: int  # What a unit of load has lately added to a step, or 0.
    motion: int  # When last checked for being stuck.


@struct
class WaitPolicy(Struct):
    """Set before the first call."""

    wait_ns_max: int  # For one step.
    stuck_ns: int
    whole_len_max: int  # A longer history goes in pieces, if its drafter takes them.
    is_blocking: bool  # It has no deadline, so it waits for lanes that are behind, too.
    asks_for_nothing: bool  # A step whose k is 0 still waits for the workers to have its tokens.


@struct
class Governor(Struct):
    mode: int
    steps: int  # Those whose k is not 0.
    ended_ns: int  # When the last of them ended, or 0 if the engine has had a prefill since.
    seed: int
    # Of the engine's step that has just ended.
    rows_seen: int  # Those that were in the one before, too.
    tokens_verified: int
    tokens_gained: int
    last_batch: int
    rows_gone: int  # Since the last new one came.
    # Averages of late steps.
    steps_averaged: int
    drafted: Float64  # Tokens a row,
    accepted: Float64  # and so is this.
    drafting_steps: Float64  # The share that had any draft.
    net_gain: Float64  # Of asking at all, as a share of a step.
    # For the engine's next step.
    tokens_per_step: Float64  # What it makes in the time of a usual step.
    threshold: Float64  # The running chance at which a token pays.
    entry_price: Float64  # In tokens, of having any draft.
    idle_steps: int  # Since one had any.
    busy_steps: int  # Since one had none.
    rest_steps: int  # Still to go.
    cumulative_probabilities: Annotated[
        list[Float64], DRAFT_LEN_MAX + 1
    ]  # Scratch: the root's, and each place's.
    calibration: Calibration
    costs: Costs


@struct
class CutNode(Struct):
    place: Int32  # In the draft that is handed over.
    room: Int32  # How much deeper its descendants may go.


@struct
class Owner(Struct):
    is_taken: int  # Someone is draining the queue.
    is_closed: bool
    is_stepping: bool
    wants_flush: bool  # Any thread may set it: the next drain then sees to the partings.
    unacked_words: int  # In all partings.
    wait_policy: WaitPolicy
    client_slot: int  # The address of a Seat,
    engine: int  # of a Tally,
    namespaces: int  # and of Tallies.
    has_sharers: bool
    steps: int
    workers: int
    first_worker: int
    lock_fd: int
    open_lanes: int  # At the last GREET_CALL.
    slots_used: int
    cpu: int
    next_stuck_check_ns: int

    step: int  # The address of the latest Step.
    rows_awaited: int
    accepted_tokens: int
    spent_ns: int  # In the step so far, but for the time between `submit` and `collect`.
    began_ns: int  # As if there were no such time.
    progress_ns: int  # 0 until the wait begins.
    load: int  # Of the step's rows.
    overloaded_steps: int  # In a row.
    has_advised: bool
    reply: Received
    cut_nodes: Annotated[list[CutNode], DRAFT_LEN_MAX]  # For each node of the tree in that reply.
    governor: Governor

    counted_steps: Annotated[list[int], NAMED_COUNTERS_MAX]  # The last that each was told of.
    lanes: Annotated[list[Lane], WORKERS_MAX]
    unacked: Annotated[list[UnackedQueues], WORKERS_MAX]
    requests: Annotated[list[Request], REQUESTS_MAX]
    # For each slot, a bit for each worker that still holds a former request in it.
    finishes_owed: Annotated[list[int], REQUESTS_MAX]


@struct
class ClientState(Struct):
    queue: Queue
    caller: Caller
    step: Step
    owner: Owner
