"""A worker's private memory."""

import ctypes
import mmap
from typing import Annotated

from ngramd.daemon.ngram.index import Index
from ngramd.shm.lane import LaneEnd, locate_lane_end
from ngramd.shm.limits import CLIENTS_MAX, REQUESTS_MAX
from ngramd.shm.segment import Segment
from ngramd.shm.structs import Struct, struct
from ngramd.shm.token_buffer import TokenBuffer


@struct
class ServedRequest(Struct):
    is_open: bool
    is_lost: bool  # Memory for its history ran out, so its drafts are empty.
    is_scan_only: bool  # Memory for its index ran out.
    is_queued: bool  # For the indexer. This and `next_queued` outlast the request.
    history: TokenBuffer
    index: Index
    prompt_len: int
    next_queued: int  # An address, or 0.


@struct
class ServedLane(Struct):
    end: LaneEnd
    epoch: int  # The client's, when we last looked.
    is_open: bool
    slots_used: int  # No slot from here on was taken in this epoch.


@struct
class WorkerState(Struct):
    block: int  # The address of our WorkerBlock.
    first_queued: int  # The addresses of ServedRequests, or 0.
    last_queued: int
    lanes: Annotated[list[ServedLane], CLIENTS_MAX]
    requests: Annotated[list[ServedRequest], CLIENTS_MAX * REQUESTS_MAX]


def new_worker_state(segment: Segment, worker: int) -> WorkerState:
    # An anonymous mapping, so that only the slots in use take memory.
    memory = mmap.mmap(-1, ctypes.sizeof(WorkerState), flags=mmap.MAP_PRIVATE)
    state = WorkerState.from_buffer(memory)
    state.block = ctypes.addressof(segment.control.workers[worker])
    for seat, lane in enumerate(state.lanes):
        lane.end = locate_lane_end(segment, worker, seat, as_worker=True)
    return state
