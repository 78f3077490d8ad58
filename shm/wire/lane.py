"""Read and write a lane: the two rings of int32 words between one client and one worker.

Positions only grow, and are masked on each access, so nothing that the peer writes can lead
outside a ring. Writes and reads stay private until `publish`.
"""

import ctypes

import numpy as np

from ngramd.shm.native.atomics import load_acquire, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Span, Words, clear, copy_words, struct_at, words
from ngramd.shm.native.structs import WORD_BYTES, Struct, struct
from ngramd.shm.wire.doorbell import wake
from ngramd.shm.wire.layout import Control, Doorbell, Geometry, LaneSide, lane_number


@struct
class Port(Struct):
    """A port is one party's private end of a lane. It fills one ring and drains the other."""

    own_side: int  # The address of a LaneSide.
    peer_side: int  # The address of a LaneSide.
    peer_doorbell: int  # The address of a Doorbell.
    peer_sleep_woken: int  # See `doorbell.wake`.
    outgoing: Span
    incoming: Span
    written: int
    write_limit: int  # The peer's read position at the last `poll`, plus the ring's size.
    read: int
    read_limit: int  # The peer's write position at the last `poll`.
    wiped: int  # The incoming ring is zeroed up to this position.


def locate_port(
    control: Control, geometry: Geometry, worker: int, client: int, *, as_worker: bool
) -> Port:
    number, address = lane_number(worker, client), ctypes.addressof(control)
    header = control.lanes[number]
    tokens = Span(address + geometry.token_ring_offset(number), geometry.token_ring_words)
    drafts = Span(address + geometry.draft_ring_offset(number), geometry.draft_ring_words)
    peer = control.clients[client] if as_worker else control.workers[worker]
    return Port(
        own_side=ctypes.addressof(header.worker if as_worker else header.client),
        peer_side=ctypes.addressof(header.client if as_worker else header.worker),
        peer_doorbell=ctypes.addressof(peer.doorbell),
        outgoing=drafts if as_worker else tokens,
        incoming=tokens if as_worker else drafts,
    )


@kernel
def announce_epoch(port: Port, epoch: int) -> None:
    """Empty both rings, and tell the peer the new epoch."""
    port.written = port.read = port.read_limit = port.wiped = 0
    port.write_limit = port.outgoing.size
    side = struct_at(LaneSide, port.own_side)
    store_release(side, "written", 0)
    store_release(side, "read", 0)
    # Release, paired with `peer_epoch`: whoever sees the epoch sees the cleared positions.
    store_release(side, "epoch", epoch)
    wake_peer(port)


@kernel
def own_epoch(port: Port) -> int:
    return int(load_acquire(struct_at(LaneSide, port.own_side), "epoch"))


@kernel
def peer_epoch(port: Port) -> int:
    return int(load_acquire(struct_at(LaneSide, port.peer_side), "epoch"))


@kernel
def peer_cpu(port: Port) -> int:
    return int(load_acquire(struct_at(Doorbell, port.peer_doorbell), "cpu"))


@kernel
def poll(port: Port) -> bool:
    """Load the peer's read and write positions. Return False if they are impossible."""
    side = struct_at(LaneSide, port.peer_side)
    # Acquires, paired with the releases in `publish`: no record is seen half written, and no
    # word is written over before it has been read.
    written = load_acquire(side, "written")
    read = load_acquire(side, "read")
    if not port.read <= written <= port.read + port.incoming.size:
        return False
    if not port.written - port.outgoing.size <= read <= port.written:
        return False
    port.read_limit = written
    port.write_limit = read + port.outgoing.size
    return True


@kernel
def room(port: Port) -> int:
    """Return how many words may be written, as of the last `poll`."""
    return port.write_limit - port.written


@kernel
def publish(port: Port) -> None:
    """Show the peer what was written and what was read. Call between records, then wake it."""
    side = struct_at(LaneSide, port.own_side)
    # Releases, paired with `poll`. `read` goes first, so a record is seen with room for its reply.
    store_release(side, "read", port.read)
    store_release(side, "written", port.written)


@kernel
def notify_peer(port: Port, written_before: int) -> None:
    """Publish and wake the peer, if anything was written since that position."""
    if port.written != written_before:
        publish(port)
        wake_peer(port)


@kernel
def publish_and_wipe(port: Port) -> None:
    """Publish, and zero the words that were read. The peer sees the new records first."""
    side = struct_at(LaneSide, port.own_side)
    store_release(side, "written", port.written)
    wipe(port.incoming, port.wiped, port.read)
    port.wiped = port.read
    store_release(side, "read", port.read)


@kernel
def wipe(ring: Span, start: int, stop: int) -> None:
    """Zero the words between two positions, or all if those are a ring or more apart."""
    offset, count = start & (ring.size - 1), min(max(stop - start, 0), ring.size)
    before_wrap = min(count, ring.size - offset)
    clear(ring.address + offset * WORD_BYTES, before_wrap * WORD_BYTES)
    if before_wrap < count:
        clear(ring.address, (count - before_wrap) * WORD_BYTES)


@kernel
def peer_read(port: Port) -> int:
    """Return the peer's read position, as of the last `poll`."""
    return port.write_limit - port.outgoing.size


@kernel
def defer_record(port: Port, words_read: int) -> None:
    """Rewind to the start of a record, and read no further until the next `poll`."""
    port.read = port.read_limit = port.read - words_read
    side = struct_at(LaneSide, port.own_side)
    store_release(side, "delays", side.delays + 1)


@kernel
def peer_delays(port: Port) -> int:
    """Return how many times the peer has called `defer_record`."""
    return int(load_acquire(struct_at(LaneSide, port.peer_side), "delays"))


@kernel
def wake_peer(port: Port) -> None:
    port.peer_sleep_woken = wake(struct_at(Doorbell, port.peer_doorbell), port.peer_sleep_woken)


@kernel
def put(port: Port, word: int) -> None:
    words(port.outgoing)[np.uint64(port.written & (port.outgoing.size - 1))] = word
    port.written += 1


@kernel
def peek(port: Port, position: int) -> int:
    return int(np.int64(words(port.incoming)[np.uint64(position & (port.incoming.size - 1))]))


@kernel
def take(port: Port) -> int:
    port.read += 1
    return peek(port, port.read - 1)


@kernel
def put_all(port: Port, source: Words, start: int, count: int) -> None:
    ring = words(port.outgoing)
    offset = port.written & (len(ring) - 1)
    before_wrap = min(count, len(ring) - offset)
    copy_words(source, start, ring, offset, before_wrap)
    if before_wrap < count:
        copy_words(source, start + before_wrap, ring, 0, count - before_wrap)
    port.written += count


@kernel
def take_all(port: Port, target: Words, start: int, count: int) -> None:
    ring = words(port.incoming)
    offset = port.read & (len(ring) - 1)
    before_wrap = min(count, len(ring) - offset)
    copy_words(ring, offset, target, start, before_wrap)
    if before_wrap < count:
        copy_words(ring, 0, target, start + before_wrap, count - before_wrap)
    port.read += count
