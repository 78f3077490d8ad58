"""A seat is one client's share of a segment: a lock byte, a block and a lane to each worker."""

import os

from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import FIRST_CLIENT_LOCK_BYTE, lane_number


def take_seat(segment: Segment) -> int:
    for seat in range(CLIENTS_MAX):
        if segment.locks.try_lock(FIRST_CLIENT_LOCK_BYTE + seat):
            block = segment.control.clients[seat]
            block.traffic_before = block.traffic
            block.pid = os.getpid()
            return seat
    raise DaemonError(f"daemon {segment.name!r} already has {CLIENTS_MAX} clients, its limit")


def vacate_seat(segment: Segment, seat: int) -> None:
    """Close the seat's lanes, so that the workers free its requests. Its holder calls."""
    for worker in range(segment.workers):
        side = segment.control.lanes[lane_number(worker, seat)].client
        side.epoch = -abs(side.epoch)  # A plain store will do: nothing is published with it.
    segment.control.clients[seat].pid = 0
    segment.locks.unlock(FIRST_CLIENT_LOCK_BYTE + seat)


def vacate_abandoned_seats(segment: Segment) -> list[int]:
    """Vacate the seats of clients that died, and return the pids that they had."""
    pids = []
    for seat, block in enumerate(segment.control.clients):
        if block.pid and segment.locks.try_lock(FIRST_CLIENT_LOCK_BYTE + seat):
            if block.pid:  # It may have left in good order meanwhile.
                pids.append(block.pid)
            vacate_seat(segment, seat)
    return pids
