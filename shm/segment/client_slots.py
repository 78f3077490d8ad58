"""A seat is one client's share of a segment: a lock byte, counters, and a lane to each worker."""

import os

from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import FIRST_CLIENT_LOCK_BYTE, lane_number


def take_seat(segment: Segment) -> int:
    for number in range(CLIENTS_MAX):
        if segment.locks.try_lock(FIRST_CLIENT_LOCK_BYTE + number):
            seat = segment.control.clients[number]
            seat.traffic_before = seat.traffic
            seat.pid = os.getpid()
            return number
    raise DaemonError(f"daemon {segment.name!r} already has {CLIENTS_MAX} clients, its limit")


def vacate_seat(segment: Segment, number: int) -> None:
    """Close the seat's lanes, so that the workers free its requests. Its holder calls."""
    for worker in range(segment.workers):
        side = segment.control.lanes[lane_number(worker, number)].client
        side.epoch = -abs(side.epoch)  # A plain store will do: nothing is published with it.
    segment.control.clients[number].pid = 0
    segment.locks.unlock(FIRST_CLIENT_LOCK_BYTE + number)


def vacate_abandoned_seats(segment: Segment) -> list[int]:
    """Vacate the seats of clients that died, and return the pids that they had."""
    pids = []
    for number, seat in enumerate(segment.control.clients):
        if seat.pid and segment.locks.try_lock(FIRST_CLIENT_LOCK_BYTE + number):
            if seat.pid:  # It may have left in good order meanwhile.
                pids.append(seat.pid)
            vacate_seat(segment, number)
    return pids
