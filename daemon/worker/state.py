"""A worker's private memory."""

import ctypes
import mmap
from typing import Annotated, Final

from ngramd.daemon.corpus.layout import CorpusMemory
from ngramd.daemon.drafters.ngram.index import Index
from ngramd.daemon.drafters.suffix.state import Workspace, prepare_workspace
from ngramd.daemon.worker.rhythm import Rhythm
from ngramd.shm.limits import CLIENTS_MAX, REQUESTS_MAX
from ngramd.shm.native.structs import Struct, struct
from ngramd.shm.native.token_buffer import TokenBuffer
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.lane import Port, locate_port
from ngramd.shm.wire.records import RECORDS_PER_PUBLISH

CPU_SET_WORDS: Final = 16  # A cpu_set_t.


@struct
class Limits(Struct):
    memory_bytes: int  # For all workers together.
    idle_ns: int  # A lane that is quiet for longer loses its requests.
    busy_poll: bool  # A worker that has requests never sleeps, if it has a core to itself.


@struct
class ServedRequest(Struct):
    is_open: bool
    is_lost: bool  # Memory for its history ran out, so its drafts are empty.
    is_scan_only: bool  # Memory for its index ran out.
    is_queued: bool  # For the indexer. This and `next_queued` outlast the request.
    is_patient: bool  # Its client would rather wait than have a draft from half an index.
    history: TokenBuffer
    suffix: int  # The address of a SuffixRequest, or 0 for the `ngram` drafter.
    index: Index  # The `ngram` drafter's.
    planned_len: int
    next_queued: int  # An address, or 0.


@struct
class Ask(Struct):
    request: int  # The address of a ServedRequest.
    step: int
    row: int
    k: int


@struct
class ServedLane(Struct):
    port: Port
    epoch: int  # The client's, when we last looked.
    is_open: bool
    slots_used: int  # No slot from here on was taken in this epoch.
    rhythm: Rhythm
    read_at_sweep: int
    quiet_since_ns: int


@struct
class WorkerState(Struct):
    workspace: Workspace  # First, to start on a cache line.
    control: int  # The segment's address.
    number: int
    workers: int
    limits: Limits
    next_sweep_ns: int
    first_queued: int  # The addresses of ServedRequests, or 0.
    last_queued: int
    is_corpus_used: bool
    corpus_bytes_mapped: int
    short_naps: int  # In a row.
    next_move_ns: int
    allowed_cpus: Annotated[list[int], CPU_SET_WORDS]
    free_cpus: Annotated[list[int], CPU_SET_WORDS]
    asks_held: int
    asks: Annotated[list[Ask], RECORDS_PER_PUBLISH]
    lanes: Annotated[list[ServedLane], CLIENTS_MAX]
    requests: Annotated[list[ServedRequest], CLIENTS_MAX * REQUESTS_MAX]


def new_worker_state(
    segment: Segment, corpus: CorpusMemory, worker: int, limits: Limits
) -> WorkerState:
    # An anonymous mapping, so that only the slots in use take memory.
    memory = mmap.mmap(-1, ctypes.sizeof(WorkerState), flags=mmap.MAP_PRIVATE)
    state = WorkerState.from_buffer(memory)
    state.control = segment.address
    state.number = worker
    state.workers = segment.workers
    state.limits = limits
    prepare_workspace(state.workspace, corpus)
    for seat, lane in enumerate(state.lanes):
        lane.port = locate_port(segment, worker, seat, as_worker=True)
    return state
