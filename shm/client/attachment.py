"""Tie a client's state to a daemon's segment, and to the next daemon's if that one goes."""

import ctypes
import mmap
import os
import time
import weakref
from typing import Final

from ngramd.shm.client.entries import compile_entries
from ngramd.shm.client.placement import Placement
from ngramd.shm.client.state import CLOSED, ClientState, Lane
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.segment.seats import take_seat, vacate_seat
from ngramd.shm.wire.lane import locate_port
from ngramd.shm.wire.layout import lane_number

LIVENESS_CHECK_S: Final = 0.2
STUCK_S: Final = 1.0
HANDSHAKE_TIMEOUT_S: Final = 0.25
_HANDSHAKE_POLL_S: Final = 0.0002

_attachments: "weakref.WeakSet[Attachment]" = weakref.WeakSet()


class Attachment:
    def __init__(self, segment: Segment) -> None:
        self.entries = compile_entries()
        # An anonymous mapping, so that only the slots in use take memory.
        memory = mmap.mmap(-1, ctypes.sizeof(ClientState), flags=mmap.MAP_PRIVATE)
        self.state = ClientState.from_buffer(memory)
        self.address = ctypes.addressof(self.state)
        self._next_check_s = 0.0
        self._is_daemon_alive = True
        self._next_stuck_check_s = 0.0
        self._positions: dict[int, tuple[int, ...]] = {}
        self._sit_down(segment)
        segment.prefault()  # Not on moving to a new daemon, which happens inside a step.
        _attachments.add(self)

    def await_lanes(self) -> None:
        """Spare the first step the handshake. A worker that is slow now can still catch up."""
        deadline = time.monotonic() + HANDSHAKE_TIMEOUT_S
        while self.entries.count_open_lanes(self.address) < self.segment.workers:
            if time.monotonic() > deadline:
                return
            time.sleep(_HANDSHAKE_POLL_S)

    def nap(self, timeout_ns: int) -> None:
        """Sleep, without the GIL, until a worker rings."""
        doorbell = self.segment.control.clients[self._seat].doorbell  # Keeps the segment mapped.
        self.entries.nap(ctypes.addressof(doorbell), self.state.nap_ticket, timeout_ns)

    def is_daemon_alive(self) -> bool:
        """Cheap enough for every step: it looks only a few times a second."""
        now_s = time.monotonic()
        if self._is_daemon_alive and now_s >= self._next_check_s:
            self._next_check_s = now_s + LIVENESS_CHECK_S
            self._is_daemon_alive = self.segment.is_supervised()
            if not self._is_daemon_alive:
                logger.warning("daemon %r is gone: no drafts until it is back", self.segment.name)
        return self._is_daemon_alive

    def restart_stuck_lanes(self) -> None:
        """Whatever was written over a lane, a new epoch mends it. Call while drafts are late."""
        now_s = time.monotonic()
        if now_s < self._next_stuck_check_s:
            return
        self._next_stuck_check_s = now_s + STUCK_S
        former, self._positions = self._positions, {}
        for worker, lane in enumerate(self.state.lanes[: self.segment.workers]):
            if lane.is_behind or lane.rows_awaited:
                delays = self.segment.control.lanes[lane_number(worker, self._seat)].worker.delays
                self._positions[worker] = (lane.epoch, lane.port.read, lane.port.written, delays)
                lane.is_stuck = self._positions[worker] == former.get(worker)

    def log_timeout(self) -> None:
        lanes = enumerate(self.state.lanes[: self.segment.workers])
        late = ", ".join(f"worker {worker}" for worker, lane in lanes if lane.is_behind)
        logger.warning("%s of daemon %r missed the deadline", late, self.segment.name)

    def try_reattach(self) -> bool:
        """Move to a new daemon of the same name, if one is ready. Call only between steps."""
        try:
            segment = Segment.attach(self.segment.name, timeout_s=0)
        except (DaemonError, OSError):
            return False
        former = self.segment
        try:
            self._sit_down(segment)
        except DaemonError:
            segment.close()
            return False
        former.close()
        self._is_daemon_alive = True
        logger.info("attached to the new daemon %r", segment.name)
        return True

    def close(self) -> None:
        if self.state.phase != CLOSED:
            self.state.phase = CLOSED
            vacate_seat(self.segment, self._seat)
            self.segment.close()
            self.entries.free_memory(self.address)

    def _sit_down(self, segment: Segment) -> None:
        segment.check_trust()
        self._seat = take_seat(segment)
        self.segment = segment
        state = self.state
        state.block = ctypes.addressof(segment.control.clients[self._seat])
        state.workers = segment.workers
        state.nap_ns = 0
        for worker in range(segment.workers):
            port = locate_port(segment, worker, self._seat, as_worker=False)
            state.lanes[worker] = Lane(port=port)
        self.placement = Placement(segment.workers, first_worker=self._seat % segment.workers)
        for request in state.requests[: state.slots_used]:
            request.epoch = request.finish_owed = 0
            request.worker = self.placement.place(request.load) if request.handle else 0


def _disown_inherited() -> None:
    """A lane has one writer, so a forked child must leave its parent's alone."""
    for attachment in list(_attachments):
        attachment.state.phase = CLOSED


os.register_at_fork(after_in_child=_disown_inherited)
