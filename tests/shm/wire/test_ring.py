"""Ten million numbered records cross the smallest ring, between two processes."""

import ctypes
import os
import sys

import numba
import numpy as np

from ngramd.shm.limits import WORKERS_MAX
from ngramd.shm.native.memory import struct_at
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire import lane
from ngramd.shm.wire.doorbell import announce_sleep, end_sleep, sleep
from ngramd.shm.wire.lane import Port, poll, publish, put_all, room, take_all, wake_peer
from ngramd.shm.wire.layout import Doorbell
from ngramd.shm.wire.records import APPEND, put_header, take_header
from tests.support.processes import kill, run

RECORDS = 10_000_000
PAYLOAD_WORDS_MAX = 64
SLEEP_NS = 10**9


@numba.njit
def fill(payload, number):
    """Every word, and the record's size, depend on its number."""
    count = 1 + (number * 2654435761 >> 8) % (PAYLOAD_WORDS_MAX if number % 16 == 0 else 6)
    for index in range(count):
        payload[index] = number * 67 + index
    return count


@numba.njit
def await_peer(port, doorbell, words_free, words_waiting):
    publish(port)
    wake_peer(port)
    for attempt in range(10**9):
        wakeups_seen = announce_sleep(doorbell)
        assert poll(port)
        is_ready = room(port) >= words_free and port.read_limit - port.read >= words_waiting
        if not is_ready and attempt > 200:
            sleep(doorbell, wakeups_seen, SLEEP_NS)
        end_sleep(doorbell)
        if is_ready:
            return


@numba.njit
def produce(port_address, doorbell_address):
    port, doorbell = struct_at(Port, port_address), struct_at(Doorbell, doorbell_address)
    payload = np.zeros(PAYLOAD_WORDS_MAX, np.int32)
    for number in range(RECORDS):
        count = fill(payload, number)
        if room(port) <= count:
            await_peer(port, doorbell, count + 1, 0)
        put_header(port, APPEND, count + 1)
        put_all(port, payload, 0, count)
        publish(port)
    wake_peer(port)


@numba.njit
def consume(port_address, doorbell_address):
    """Return how many records came whole and in order."""
    port, doorbell = struct_at(Port, port_address), struct_at(Doorbell, doorbell_address)
    expected, found = np.zeros((2, PAYLOAD_WORDS_MAX), np.int32)
    for number in range(RECORDS):
        if port.read == port.read_limit:
            await_peer(port, doorbell, 0, 1)
        count = fill(expected, number)
        if take_header(port) != (APPEND, count + 1):
            return number
        take_all(port, found, 0, count)
        for index in range(count):
            if found[index] != expected[index]:
                return number
    return RECORDS


def main(name):
    segment = Segment.create(name, WORKERS_MAX)
    segment.unlink()
    is_consumer = (producer := os.fork()) != 0
    port = lane.locate_port(segment.control, segment.geometry, 0, 0, as_worker=is_consumer)
    slot = (segment.control.workers if is_consumer else segment.control.clients)[0]
    addresses = ctypes.addressof(port), ctypes.addressof(slot.doorbell)
    if not is_consumer:
        produce(*addresses)
        os._exit(0)
    try:
        print(consume(*addresses), port.read // port.incoming.size, port.read_limit - port.read)
    finally:
        kill(producer)
        os.wait()


def test_no_record_is_torn_lost_or_repeated(name):
    printed = run(sys.executable, "-m", "tests.shm.wire.test_ring", name).stdout
    records, laps, words_left = map(int, printed.split())
    assert (records, words_left) == (RECORDS, 0)
    assert laps > 10_000


if __name__ == "__main__":
    main(sys.argv[1])
