"""Take and free client slots. A slot is a lock byte, counters, and a lane to each worker."""

import os

from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import CLIENTS_MAX
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import FIRST_CLIENT_LOCK_BYTE, lane_number


def take_client_slot(segment: Segment) -> int:
    for number in range(CLIENTS_MAX):
        if segment.locks.try_lock(FIRST_CLIENT_LOCK_BYTE + number):
            slot = segment.control.clients[number]
            slot.traffic_before = slot.traffic
            slot.pid = os.getpid()
            return number
    raise DaemonError(f"daemon {segment.name!r} already has {CLIENTS_MAX} clients, its limit")


def vacate_client_slot(segment: Segment, number: int) -> None:
    """Close the slot's lanes, so that workers free its requests. Only the lock's owner may call."""
    for worker in range(segment.workers):
        side = segment.control.lanes[lane_number(worker, number)].client
        side.epoch = -abs(side.epoch)  # A plain store will do: nothing is published with it.
    segment.control.clients[number].pid = 0
    segment.locks.unlock(FIRST_CLIENT_LOCK_BYTE + number)


def vacate_abandoned_client_slots(segment: Segment) -> list[int]:
    """Vacate the slots of clients that died, and return those clients' pids."""
    pids = []
    for number, slot in enumerate(segment.control.clients):
        if slot.pid and segment.locks.try_lock(FIRST_CLIENT_LOCK_BYTE + number):
            if slot.pid:  # The client may have detached before we got the lock.
                pids.append(slot.pid)
            vacate_client_slot(segment, number)
    return pids
