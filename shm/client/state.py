"""Declare a client's private memory, and who may write each part.

The *caller* is the Python thread. It checks each call against its own record of the open requests,
and queues it. The *owner* is whichever thread is draining the queue, and has all the state that
workers are told of. The two share only the queue, and the step that is in it.
"""

from typing import Annotated, Final

from ngramd.shm.client.governor.costs import Shape
from ngramd.shm.client.governor.forecast import Outlook
from ngramd.shm.client.governor.state import Governor, Plan
from ngramd.shm.client.trust import Difference, Trust
from ngramd.shm.limits import DRAFT_LEN_MAX, REQUESTS_MAX, WORKERS_MAX
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.cpython import PyBuffer
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.native.token_buffer import TokenBuffer
from ngramd.shm.wire.lane import Port
from ngramd.shm.wire.layout import NAMED_COUNTERS_MAX
from ngramd.shm.wire.records import Received

CALLS_MAX: Final = 4096  # The calls of two steps may have to wait behind an async step.
SHADOW_ASKS_MAX: Final = 1024  # On each lane.
NO_ROW: Final = -1
SLOT_MASK: Final = REQUESTS_MAX - 1  # A handle is a serial number times REQUESTS_MAX, plus a slot.

# Why a row went without its draft.
WAS_LATE: Final = 1
WAS_SHED: Final = 2


@struct
class Call(Struct):
    kind: int
    argument: int


@struct
class Queue(Struct):
    pushed: int  # The caller writes.
    last_async_step: int  # The caller writes the latest async step's position.
    done: int  # The owner writes.
    passed: int  # No async step before this position will be run any more.
    calls: Annotated[list[Call], CALLS_MAX]


@struct
class SlotState(Struct):
    """The caller keeps this record of each request slot."""

    handle: int  # 0 when the slot is free.
    history_len: int
    missing_len: int  # How many of a borrowed prompt's first tokens are still unread.
    last_step: int


@struct
class Caller(Struct):
    is_closed: bool
    has_step: bool  # A step was queued, and its drafts have not been handed over.
    has_borrowed: bool  # `Client` must read more of a borrowed prompt after each step.
    sections: int  # The most sections of packed drafts that any request has needed.
    status: int  # The status code of the last `calls.propose`.
    refused_row: int
    slots_used: int  # No slot from here on was ever taken.
    free_count: int
    array: PyBuffer
    slots: Annotated[list[SlotState], REQUESTS_MAX]
    free_slots: Annotated[list[Int32], REQUESTS_MAX]


@struct
class Row(Struct):
    """A row is one request's part in a step. The caller fills the first three fields."""

    handle: int
    first_token: int  # An index into the step's `new_tokens`.
    token_count: Int32
    async_row: Int32  # The row's index in its async step, if it has one.
    worker: Int32
    next_row: Int32  # The next row on the same lane, or NO_ROW.
    accepted: Int32  # How many tokens of the request's last draft were accepted.
    head_accepted: Int32  # How many of those a draft head had drafted.
    head_alone: float  # About how many it would have had accepted without us.
    more_steps: float  # See `speedup._count_steps`.
    drop_reason: Int32  # WAS_LATE, WAS_SHED or 0.
    verified: Int32  # How many of them a scheduler had verified. An async step fills this in.
    length: Int32  # This and the next are the request's part of the step's `Plan`.
    mixed_length: Int32
    is_awaited: bool
    asked_epoch: int


@struct
class Step(Struct):
    """The caller fills it, the owner has it until it `is_over`, and then the caller reads it."""

    number: int
    batch: int
    k: int
    head_len: int  # A draft head fills this many positions of every row, and they are verified.
    sections: int  # See `drafts.py`.
    called_ns: int
    new_tokens: TokenBuffer
    packed_drafts: TokenBuffer  # See `drafts.py`.
    draft_len_max: int  # Less than k if the engine's switch says so.
    asked_k: int  # It is 0 while the governor rests, and unless the engine is on.
    checks_daemon: bool  # The caller should see whether the daemon still runs.
    confidence_min: int  # See `records.pack_budget`.
    is_over: int
    rows_missed: int
    rows_hurried: int
    rows_shed: int  # These were not asked for, for lack of time.
    rows_refused: int  # There was no memory for their histories.
    late_workers: int  # A bit for each worker that missed the deadline.
    workers_wanted: int  # It is nonzero only in the step that finds an overload to be lasting.
    shape: Shape
    plan: Plan
    rows: Annotated[list[Row], REQUESTS_MAX]


@struct
class ShadowDraft(Struct):
    """Shadow mode follows this draft through a request's next tokens. See `shadow.py`."""

    draft: TokenBuffer
    is_followed: bool
    length: Int32
    verified: Int32  # How many of its first nodes would be verified.
    node: Int32  # The last node that was right, or -1.
    depth: Int32
    gained: Int32  # Tokens that would have been accepted, and that no speed-up has counted yet.
    cursor: int  # The next position of the history to compare, or the first for a new draft.
    switch_changes: int  # The draft is stale once `SwitchState.changes` has moved on from this.


@struct
class Request(Struct):
    handle: int  # 0 when the slot is free.
    history: TokenBuffer  # The latest draft is kept just past its end. See `histories.py`.
    draft_len: int  # How much of that draft the engine was given.
    untrimmed_len: int  # Its length before the governor's cut. 0 for an ungoverned chain.
    has_stepped: bool  # Only a governed client sets this.
    outlook: Outlook
    worker: int
    epoch: int  # The lane's epoch at its OPEN. Under any other, it must be opened again.
    sent: int  # The tokens that were sent in that epoch end here.
    first_sent: int  # Those tokens start here.
    missing_len: int  # The tokens before this are still unread in a borrowed prompt.
    max_model_len: int
    vocab_size: int
    draft_len_max: int
    end_len: int  # The history's length at which the response ends, or 0 if none is known.
    stop_tokens: TokenBuffer
    banned_tokens: TokenBuffer  # They include the end tokens.
    end_tokens: TokenBuffer
    is_out_of_sync: bool  # An async step found its history to differ from the engine's.
    is_refused: bool  # The client had no memory for its history, so it gets no more drafts.
    is_lost: bool  # The worker had no memory for its history.
    shares: bool  # Its response joins the corpus.
    takes_chunks: bool
    wants_trees: bool
    prompt_len: int  # It includes the prediction, which lies before the prompt in `history`.
    prediction_len: int  # It includes the padding token on each side of the prediction.
    encoded_options: TokenBuffer  # See `records.encode_options`.
    counters: int  # The index of its namespace's counters in the segment.
    counters_key: int  # That index is valid only while the counters have this key.
    load: int
    arrivals: Int32  # Since `Speedup.arrivals` was this, it would have taken `other_steps`.
    other_steps: float
    difference: Difference
    shadow: ShadowDraft


@struct
class Chunk(Struct):
    """A chunk of a borrowed prompt holds the tokens just before those that were read so far."""

    handle: int
    tokens: TokenBuffer


@struct
class UnackedResponse(Struct):
    """A finished response waits in this, on the C heap, to be stored. See `responses.py`."""

    next: int  # An address, or 0.
    encoded_options: TokenBuffer
    tokens: TokenBuffer
    sent_len: int
    end: int  # The ring's write position after the response's COMPLETE.


@struct
class ResponseQueue(Struct):
    first: int  # Addresses, or 0.
    last: int


@struct
class SlotRange(Struct):
    start: int
    stop: int


@struct
class SlotAddresses(Struct):
    """This tells the owner where the client's slot and lanes lie in a segment."""

    client_slot: int  # The address of a ClientSlot.
    workers: int
    first_worker: int
    lock_fd: int  # The segment's file, whose lock shows whether the daemon is alive.
    engines: int  # This and `namespaces` are the addresses of CounterTables.
    namespaces: int
    switches: int
    engine_name: Namespace
    ports: Annotated[list[Port], WORKERS_MAX]


@struct
class Lane(Struct):
    port: Port
    worker: int
    epoch: int  # 0 until the lane is first used.
    is_open: bool  # The worker has agreed to the epoch.
    is_stuck: bool  # Nothing has moved for so long that the lane should be reset.
    is_behind: bool  # It missed a deadline, and is asked nothing until it has caught up.
    behind_until: int  # The worker has caught up once it has read to this position.
    first_row: int
    last_row: int
    unasked_row: int  # No row before this one is left to ask for.
    rows_awaited: int
    asks_in_flight: int
    shadow_asks: int  # A running total.
    backlog: SlotRange  # The slots that may have a record or tokens to send.
    pending_chunks: SlotRange  # The slots that may have the start of a long history to send.
    load: int  # The total load of its open requests.
    # These four describe the current step. A hurried row counts for less load.
    rows_asked: int
    load_asked: int
    load_unasked: int
    done_ns: int  # How far into the step its last reply came.
    pace_ns: int  # The recent time per unit of load, or 0 if it is unknown.
    motion: int  # A sum of the lane's positions, at the last check for being stuck.


@struct
class WaitPolicy(Struct):
    """These limits on waiting are set before the first call."""

    wait_ns_max: int  # Per step.
    stuck_ns: int
    whole_len_max: int  # A longer history is sent in chunks, if its drafter takes them.
    is_blocking: bool  # The client has no deadline, so it also waits for lanes that are behind.
    waits_at_zero_k: bool  # A step whose k is 0 still waits for the workers to have its tokens.


@struct
class CutNode(Struct):
    position: Int32  # The node's position in the draft after the cut.
    room: Int32  # How much deeper its descendants may go.


@struct
class SwitchState(Struct):
    """See `switch.py`."""

    table: int  # The address of the Switches.
    key: int
    own_mode: int  # This applies while the table has no entry with that key.
    mode: int
    draft_len_max: int
    changes: int  # How often the mode has changed.
    serial: int  # The table's, when it was last read.
    next_check_ns: int
    called_ns: int  # When the last step began.
    period_ns: int  # The recent time from one step to the next.


@struct
class ShadowAsk(Struct):
    handle: int
    history_len: int


@struct
class ShadowState(Struct):
    k: int  # The largest k of any step in shadow mode. An engine that is told to rest gives 0.
    asks: Annotated[list[ShadowAsk], WORKERS_MAX * SHADOW_ASKS_MAX]


@struct
class Sums(Struct):
    """These are added to the `NamedCounters` fields of the same names."""

    rows: int
    drafted_tokens: int
    accepted_tokens: int
    head_accepted_tokens: int
    late: int
    shed: int
    with_ns: int
    without_ns: int


@struct
class Owner(Struct):
    is_taken: int  # Someone is draining the queue.
    is_closed: bool
    is_stepping: bool
    wants_flush: bool  # Any thread may set this, to have the next drain flush the responses.
    unacked_words: int  # The size of all unacknowledged responses.
    wait_policy: WaitPolicy
    client_slot: int  # The address of a ClientSlot.
    engine: int  # The address of the engine's NamedCounters.
    namespaces: int  # The address of a CounterTable.
    has_sharers: bool  # Some request has had a namespace.
    workers: int
    first_worker: int
    lock_fd: int
    slots_used: int
    cpu: int
    next_stuck_check_ns: int

    step: int  # The address of the latest Step.
    rows_awaited: int
    accepted_tokens: int
    spent_ns: int  # The step's time so far, less any time between `submit` and `collect`.
    began_ns: int  # The step's start, moved later by that same time.
    progress_ns: int  # When a lane last moved, or 0 until the wait begins.
    load: int  # The total load of the step's rows.
    overloaded_steps: int  # Consecutive steps that hurried or shed a row.
    has_advised: bool  # `Step.workers_wanted` has been set once.
    reply: Received
    cut_nodes: Annotated[list[CutNode], DRAFT_LEN_MAX]  # Scratch for `exchange._cut_tree`.
    switch: SwitchState
    sums: Sums  # Scratch for `counters.py`.
    governor: Governor
    has_head: bool  # Its drafts are merged with a draft head's. See `hybrid.py`.
    last_head_len: int  # The `head_len` of the step before the present one.
    last_async_position: int  # The position in the queue of the last async step that ran.
    trust: Trust

    counted_steps: Annotated[list[int], NAMED_COUNTERS_MAX]  # Each namespace's last counted step.
    lanes: Annotated[list[Lane], WORKERS_MAX]
    sent_responses: Annotated[list[ResponseQueue], WORKERS_MAX]
    unsent_responses: Annotated[list[ResponseQueue], WORKERS_MAX]
    requests: Annotated[list[Request], REQUESTS_MAX]
    # For each slot, a bit for each worker that still holds a former request in it.
    pending_finishes: Annotated[list[int], REQUESTS_MAX]
    shadow: ShadowState


@struct
class ClientState(Struct):
    queue: Queue
    caller: Caller
    step: Step
    owner: Owner
