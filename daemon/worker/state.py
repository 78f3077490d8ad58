"""Declare the layout of a worker's private memory."""

import ctypes
from collections.abc import Sequence
from typing import Annotated, Final

import numpy as np

from ngramd.daemon.corpus.store.layout import CorpusMemory
from ngramd.daemon.corpus.store.storing import Response
from ngramd.daemon.corpus.store.writer import Writer
from ngramd.daemon.drafters.interface import GROUP_LEN_MAX, Request, Turn
from ngramd.daemon.worker.rhythm import Rhythm
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.structs import Int32, Struct, allocate, struct
from ngramd.shm.options import DRAFTERS
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.lane import Port, locate_port
from ngramd.shm.wire.records import DRAFT, LEFTOVER_SLOT, SCORED_DRAFT, Ask, Opening, Reply

CPU_SET_WORDS: Final = 16  # A cpu_set_t.
DEFERRED_KINDS: Final = 2
SLOTS: Final = LEFTOVER_SLOT + 1  # A lane has this many request slots.

_blank_workspaces: Final[list[bytes]] = []  # Keeps them alive: compiled code has only addresses.


@struct
class Limits(Struct):
    memory_bytes: int  # For all workers together.
    idle_ns: int  # A lane that is idle for longer loses its requests.
    busy_poll: bool  # A worker that has requests never sleeps, if it has a core to itself.


@struct
class Sharing(Struct):
    """A request that has a namespace or a base keeps this on the C heap."""

    response: Response
    namespace: Namespace
    base: Namespace  # Only the key is set.


@struct
class ServedRequest(Struct):
    """A request takes five cache lines. A step with no corpus reads the first two or three."""

    is_open: bool
    is_lost: bool  # There was no room for its history.
    is_starved: bool  # There was no room for its drafter's index.
    is_blocking: bool
    deferred: Int32  # A bit for each queue that it is in. This and `next_queued` outlast a close.
    received_len: Int32  # The history's length, even if that is lost.
    stores: bool  # Its response joins the corpus.
    shown: Request  # The part that its drafter sees.
    sharing: int  # The address of a Sharing, or 0.
    stored_len: int  # The tokens up to here have been offered to the corpus, or are the prompt.
    counted_bytes: int  # Its part of the worker's `memory_bytes`.
    next_queued: Annotated[list[int], DEFERRED_KINDS]  # Addresses, or 0.


@struct
class HeldAsk(Struct):
    request: int  # The address of a ServedRequest.
    ask: Ask
    turn: Turn


@struct
class DeferredQueue(Struct):
    first: int  # The addresses of ServedRequests, or 0.
    last: int


@struct
class ServedLane(Struct):
    port: Port
    epoch: int  # The client's epoch when we last looked.
    is_open: bool
    slots_used: int  # No slot from here on was taken in this epoch.
    step: int  # The step number of the latest blocking ask.
    k: int  # The draft length of the latest ask.
    rhythm: Rhythm
    deferred: Annotated[list[DeferredQueue], DEFERRED_KINDS]
    written_at_wipe: int
    read_at_check: int
    idle_since_ns: int


@struct
class ServedDrafter(Struct):
    workspace: int  # An address.
    blank_workspace: int  # The address of a copy that has never been drafted in.
    workspace_bytes: int
    reply_kind: int


@struct
class Cores(Struct):
    is_narrowed: bool  # We have changed our affinity mask from `allowed` to `kept`.
    allowed: Annotated[list[int], CPU_SET_WORDS]
    kept: Annotated[list[int], CPU_SET_WORDS]
    scratch: Annotated[list[int], CPU_SET_WORDS]


@struct
class WorkerState(Struct):
    requests: Annotated[list[ServedRequest], CLIENTS_MAX * SLOTS]  # First, to be aligned.
    control: int  # The segment's address.
    number: int
    workers: int
    limits: Limits
    next_idle_check_ns: int
    clients_with_work: int  # A bit for each client whose lane has deferred work.
    last_worked_client: int  # The client that got the last slice of deferred work.
    yield_client: int
    yield_until_ns: int  # Until then, `yield_client` should have its core. 0 if none should.
    is_corpus_used: bool
    corpus_bytes_mapped: int
    short_sleeps: int  # How many sleeps in a row ended within a spin's time.
    next_move_ns: int
    drafters: Annotated[list[ServedDrafter], len(DRAFTERS)]
    asks_held: int
    asks: Annotated[list[HeldAsk], GROUP_LEN_MAX]
    reply: Reply
    lanes: Annotated[list[ServedLane], CLIENTS_MAX]
    opening: Opening
    writer: Writer
    cores: Cores


def new_worker_state(
    segment: Segment, corpus: CorpusMemory, workspaces: Sequence[Struct], limits: Limits
) -> WorkerState:
    """Return the state that workers inherit and `assign`. The caller keeps `workspaces` alive."""
    state = allocate(WorkerState)
    state.control = segment.address
    state.workers = segment.workers
    state.limits = limits
    state.writer.corpus, state.writer.is_journaled = corpus.view(), True
    for served, traits, space in zip(state.drafters, DRAFTERS.values(), workspaces, strict=True):
        served.workspace, served.workspace_bytes = ctypes.addressof(space), ctypes.sizeof(space)
        served.reply_kind = SCORED_DRAFT if traits.gives_confidences else DRAFT
    return state


def assign(state: WorkerState, segment: Segment, number: int) -> None:
    """Make the state this worker's own. Call this in its process, before it serves."""
    state.number = number
    for served in state.drafters:
        _blank_workspaces.append(ctypes.string_at(served.workspace, served.workspace_bytes))
        served.blank_workspace = np.frombuffer(_blank_workspaces[-1], np.uint8).ctypes.data
    for client, lane in enumerate(state.lanes):
        lane.port = locate_port(segment.control, segment.geometry, number, client, as_worker=True)
