"""Open a client's lanes, and reset one after any fault.

The client announces a new epoch and leaves the rings alone. The worker forgets the lane's
requests and announces the same epoch. Either party closes the lane by announcing the epoch's
negative: a client when it leaves, a worker when it is new, has read a malformed record, or
has heard nothing for a long time.
"""

from typing import Final

from ngramd.shm.client.responses import resend_unacked
from ngramd.shm.client.state import Lane, Owner, SlotRange
from ngramd.shm.native.compiler import kernel
from ngramd.shm.wire.lane import announce_epoch, own_epoch, peer_cpu, peer_epoch, poll

_EPOCH_MASK: Final = (1 << 62) - 1


@kernel
def sync_lane(owner: Owner, lane: Lane) -> bool:
    """Read the worker's side of the lane, and return whether the rings may be used."""
    answer = peer_epoch(lane.port)
    if lane.epoch == 0 or lane.is_stuck:
        reset_lane(owner, lane)
    elif answer == lane.epoch and poll(lane.port):
        lane.is_open = True
    elif lane.is_open or abs(answer) == lane.epoch:
        reset_lane(owner, lane)
    return lane.is_open


@kernel
def reset_lane(owner: Owner, lane: Lane) -> None:
    """Make the worker forget this lane's requests. Each is sent again, from its first token."""
    # Masked, because what is read from the segment may be anything.
    lane.epoch = (max(lane.epoch, abs(own_epoch(lane.port))) & _EPOCH_MASK) + 1
    lane.is_open = lane.is_stuck = False
    lane.asks_in_flight = lane.behind_until = 0
    resend_unacked(owner, lane.worker, lane.worker)
    lane.unasked_row = lane.first_row
    lane.backlog.start, lane.backlog.stop = 0, owner.slots_used
    announce_epoch(lane.port, lane.epoch)


@kernel
def shares_cpu(owner: Owner, lane: Lane) -> bool:
    return peer_cpu(lane.port) == owner.cpu


@kernel
def widen(slots: SlotRange, slot: int) -> None:
    """Extend the range to include the slot."""
    if slots.start >= slots.stop:
        slots.start, slots.stop = slot, slot + 1
    else:
        slots.start, slots.stop = min(slots.start, slot), max(slots.stop, slot + 1)
