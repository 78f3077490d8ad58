"""Tie a client's state to a daemon's segment, and to the next daemon's if that one goes."""

import ctypes
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from ngramd.shm.client import codes
from ngramd.shm.client.calls import compile_entries
from ngramd.shm.client.state import ClientState, SlotAddresses, WaitPolicy
from ngramd.shm.errors import DaemonError, NotReadyError, NotRunningError
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.structs import allocate
from ngramd.shm.options import digest_drafters
from ngramd.shm.segment.client_slots import take_client_slot, vacate_client_slot
from ngramd.shm.segment.mapping import Segment, mismatch
from ngramd.shm.wire.lane import locate_port

_LIVENESS_CHECK_S: Final = 0.2
_HANDSHAKE_TIMEOUT_S: Final = 0.25
_POLL_S: Final = 0.0002
_UNACKED_TIMEOUT_S: Final = 1.0
_FLUSH_INTERVAL_S: Final = 0.25

_attachments: "weakref.WeakSet[Attachment]" = weakref.WeakSet()


class _Binding(NamedTuple):
    segment: Segment
    client_slot: int
    addresses: SlotAddresses
    position: int  # The queue position of its ATTACH_CALL, or of a later call.

    def leave(self) -> None:
        vacate_client_slot(self.segment, self.client_slot)
        self.segment.close()


class Attachment:
    def __init__(
        self,
        segment: Segment,
        wait_policy: WaitPolicy,
        logger: logging.Logger,
        engine_name: str,
        mode: int,
    ) -> None:
        self.name, self.logger, self._engine_name = segment.name, logger, Namespace.of(engine_name)
        self.entries = compile_entries()
        self.state = allocate(ClientState)
        self.state.owner.wait_policy = wait_policy
        self.state.owner.switch.own_mode = self.state.owner.switch.mode = mode
        self.address = ctypes.addressof(self.state)
        self._next_check_s = 0.0
        # A blocking step raises if the daemon is gone, so it needs a fresh answer each time.
        self._check_interval_s = 0 if wait_policy.is_blocking else _LIVENESS_CHECK_S
        self._is_daemon_alive = self._has_had_daemon = not segment.is_vacant
        # Behind an async step, or after an interrupt, the owner may still use any of these.
        self._bindings: list[_Binding] = []
        self._is_watched = False
        self._closing = threading.Event()
        # This guards a change of segment, and the steps of a client that another thread may move.
        self.lock = threading.RLock()
        self._move_to(segment)
        segment.prefault()  # Not in `try_reattach`, which is called inside a step.
        _attachments.add(self)

    @property
    def is_moving(self) -> bool:
        return len(self._bindings) > 1

    def call(self, entry: Callable[..., int], *arguments: Any) -> int:
        """Queue a call and drain the queue. If that is interrupted, the next call drains it."""
        while (status := entry(self.address, *arguments)) == codes.QUEUE_FULL:
            self._drain_shortly()
        self.drain()
        return status

    def drain(self) -> None:
        self.entries.run(self.address, False)

    def catch_up(self) -> None:
        """Drain the queue, and leave the segments that the owner has left."""
        with self.lock:
            self.drain()
            while self.is_moving and self.state.queue.done > self._bindings[1].position:
                self._bindings.pop(0).leave()

    def queue_call(self, kind: int, argument: int = 0) -> int:
        return self.call(self.entries.queue_other, kind, argument)

    def await_lanes(self) -> None:
        """Wait briefly for the lanes to open, to spare the first step. Slow ones can open later."""
        deadline = time.monotonic() + _HANDSHAKE_TIMEOUT_S * self._is_daemon_alive
        lanes = self.state.owner.lanes[: self.state.owner.workers]
        self.queue_call(codes.HANDSHAKE_CALL)
        while not all(lane.is_open for lane in lanes) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            self.queue_call(codes.HANDSHAKE_CALL)

    def is_daemon_alive(self) -> bool:
        """Return whether the daemon runs. The answer is cached, so every step can afford to ask."""
        now_s = time.monotonic()
        if self._is_daemon_alive and now_s >= self._next_check_s:
            self._next_check_s = now_s + self._check_interval_s
            self._is_daemon_alive = self._bindings[-1].segment.is_supervised()
            if not self._is_daemon_alive:
                self.logger.warning("daemon %r is gone: no drafts until it is back", self.name)
        return self._is_daemon_alive

    def try_reattach(self) -> bool:
        """Move to a new daemon of the same name, if one is ready."""
        try:
            with self.lock:
                self._move_to(Segment.attach(self.name, timeout_s=0))
        except (NotRunningError, NotReadyError):
            return False
        except (DaemonError, OSError) as error:
            self.logger.error("%s", error)
            return False
        news = "the new daemon %r" if self._has_had_daemon else "the daemon %r, which has started"
        self.logger.info(f"attached to {news}", self.name)
        self._is_daemon_alive = self._has_had_daemon = True
        return True

    def switch_daemon(self, segment: Segment) -> None:
        """Move to a daemon of another name for good. Any thread may call."""
        segment.prefault()
        with self.lock:
            if self._closing.is_set():
                raise DaemonError("the client is closed")
            self._move_to(segment)
            self.name = segment.name
            self._is_daemon_alive = self._has_had_daemon = True

    def watch_unacked(self) -> None:
        """Start a thread that resends unacknowledged responses even if no more steps come."""
        if not self._is_watched:
            self._is_watched = True
            threading.Thread(target=self._watch, name="ngramd-flush", daemon=True).start()

    def close(self) -> None:
        self._closing.set()
        with self.lock:
            if self._is_watched and self.queue_call(codes.FINISH_SHARING_CALL) == codes.QUEUED:
                self._await_unacked()
            if self.queue_call(codes.CLOSE_CALL, ctypes.addressof(self.state.step)) == codes.QUEUED:
                while not self.state.owner.is_closed:
                    self._drain_shortly()
                while self._bindings:
                    self._bindings.pop().leave()

    def _watch(self) -> None:
        while not self._closing.wait(_FLUSH_INTERVAL_S):
            if self.state.owner.unacked_words and not self.state.owner.is_stepping:
                self._flush_unacked()

    def _flush_unacked(self) -> None:
        self.state.owner.wants_flush = True
        self.drain()

    def _await_unacked(self) -> None:
        deadline = time.monotonic() + _UNACKED_TIMEOUT_S
        while self.state.owner.unacked_words and time.monotonic() < deadline:
            if not (self._bindings[-1].segment.is_supervised() or self.try_reattach()):
                return
            time.sleep(_POLL_S)
            self._flush_unacked()

    def _drain_shortly(self) -> None:
        """Drain after a pause. Another thread is the owner, which never lasts long."""
        time.sleep(_POLL_S)
        self.drain()

    def _move_to(self, segment: Segment) -> None:
        segment.check_trust()
        if segment.control.header.drafters_digest != digest_drafters() and not segment.is_vacant:
            raise mismatch(f"daemon {segment.name!r} has other drafters than this program")
        client_slot, control, workers = take_client_slot(segment), segment.control, segment.workers
        addresses = SlotAddresses(
            ctypes.addressof(control.clients[client_slot]), workers, client_slot % workers
        )
        addresses.lock_fd, addresses.engine_name = segment.locks.fileno(), self._engine_name
        addresses.engines = ctypes.addressof(control.engines)
        addresses.namespaces = ctypes.addressof(control.namespaces)
        addresses.switches = ctypes.addressof(control.switches)
        for worker in range(workers):
            port = locate_port(control, segment.geometry, worker, client_slot, as_worker=False)
            addresses.ports[worker] = port
        self._bindings.append(_Binding(segment, client_slot, addresses, self.state.queue.pushed))
        self.queue_call(codes.ATTACH_CALL, ctypes.addressof(addresses))
        # Each call is queued whole, under the GIL, but another thread's may have come before ours.
        self._bindings[-1] = self._bindings[-1]._replace(position=self.state.queue.pushed - 1)
        self.catch_up()


def _disown_inherited() -> None:
    """Close the clients in a forked child, because a lane may have only one writer."""
    for attachment in list(_attachments):
        attachment.lock = threading.RLock()  # A thread of the parent may have held it.
        attachment.state.caller.is_closed = True
        attachment.state.owner.is_taken = 1  # It is never released, so no queued call runs.


os.register_at_fork(after_in_child=_disown_inherited)
