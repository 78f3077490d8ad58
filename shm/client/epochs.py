"""The client's half of opening a lane.

The client announces a new epoch and leaves the rings alone. The worker forgets the lane's
requests and announces the same epoch. Either party closes the lane by announcing the epoch's
negative: a client when it leaves, a worker when it is new, has read nonsense, or has long heard
nothing.
"""

from typing import Final

from ngramd.shm.client.state import ClientState, Lane
from ngramd.shm.native.compiler import kernel
from ngramd.shm.wire.lane import announce_epoch, own_epoch, peer_epoch, poll

_EPOCH_MASK: Final = (1 << 62) - 1


@kernel
def sync_lane(state: ClientState, lane: Lane) -> bool:
    """Read the worker's side of the lane, and return whether the rings may be used."""
    answer = peer_epoch(lane.port)
    if lane.epoch == 0 or lane.is_stuck:
        reset_lane(state, lane)
    elif answer == lane.epoch and poll(lane.port):
        lane.is_open = True
    elif lane.is_open or abs(answer) == lane.epoch:
        reset_lane(state, lane)
    return lane.is_open


@kernel
def reset_lane(state: ClientState, lane: Lane) -> None:
    """Make the worker forget this lane's requests. Each is sent again, from its first token."""
    # Masked, because what is read from the segment may be anything.
    lane.epoch = (max(lane.epoch, abs(own_epoch(lane.port))) & _EPOCH_MASK) + 1
    lane.is_open = lane.is_stuck = False
    lane.asks_in_flight = 0
    lane.unasked_row = lane.first_row
    lane.backlog_start = 0
    lane.backlog_stop = state.slots_used
    announce_epoch(lane.port, lane.epoch)
