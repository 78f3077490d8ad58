"""A seat is one client's share of a segment: a lock byte, counters, and a lane to each worker."""

import os

from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import FIRST_CLIENT_LOCK_BYTE, lane_number


def take_client_slot(segment: Segment) -> int:
    for number in range(CLIENTS_MAX):
        if segment.locks.try_lock(FIRST_CLIENT_LOCK_BYTE + number):
            client_slot = segment.control.clients[number]
            client_slot.traffic_before = client_slot.traffic
            client_slot.pid = os.getpid()
            return number
    raise DaemonError(f"daemon {segment.name!r} already has {CLIENTS_MAX} clients, its limit")


def vacate_client_slot(segment: Segment, number: int) -> None:
    """Close the seat's lanes, so that the workers free its requests. Its holder calls."""
    for worker in range(segment.workers):
        side = segment.control.lanes[lane_number(worker, number)].client
        side.epoch = -abs(side.epoch)  # A plain store will do: nothing is published with it.
    segment.control.clients[number].pid = 0
    segment.locks.unlock(FIRST_CLIENT_LOCK_BYTE + number)


def vacate_abandoned_client_slots(segment: Segment) -> list[int]:
    """Vacate the seats of clients that died, and return the pids that they had."""
    pids = []
    for number, client_slot in enumerate(segment.control.clients):
        if client_slot.pid and segment.locks.try_lock(FIRST_CLIENT_LOCK_BYTE + number):
            if client_slot.pid:  # It may have left in good order meanwhile.
                pids.append(client_slot.pid)
            vacate_client_slot(segment, number)
    return pids
