"""Queue a step's whole exchange on a device's stream: copy down, draft on the host, copy back.

The engine's thread then waits for nothing, and learns of any fault a step later. If the stream
cannot call the host, that thread runs the same async step itself. None of this has run on a GPU.
"""

import collections
import ctypes
import functools
import logging
import os
import time
import weakref
from collections.abc import Hashable
from typing import Any, Final

import torch
from numpy.typing import NDArray

from ngramd.integration.core import streams
from ngramd.integration.distributed import transfers
from ngramd.integration.distributed.broadcast import DraftBroadcast
from ngramd.shm.client.async_step import AsyncStep, compile_async_step
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.limits import PADDING
from ngramd.shm.native.memory import Span
from ngramd.shm.native.structs import allocate

# The self-test pauses the stream for each of these times in turn, until the host gets ahead of it.
_PAUSES_S: Final = (0.02, 0.2, 0.9)


class _Slot:
    """A slot holds one async step and the pinned memory that receives its sampled tokens."""

    def __init__(self, broadcast: DraftBroadcast, device: torch.device) -> None:
        self._broadcast = broadcast  # The step writes its drafts to this memory.
        batch_max, k_max = broadcast.host_tokens.shape
        is_pinned = device.type != transfers.HOST.type
        shape = (batch_max * (k_max + 3),)  # The layout is that of `AsyncStep.sampled`.
        pinned = transfers.new_buffer(shape, torch.int32, transfers.HOST, pin_memory=is_pinned)
        self.view = functools.lru_cache(transfers.CACHED_VIEWS_MAX)(lambda size: pinned[:size])
        self.async_step = async_step = allocate(AsyncStep)
        async_step.k_max, async_step.sampled = k_max, _span(pinned.numpy())
        async_step.tokens = _span(broadcast.host_tokens)
        async_step.confidences = _span(broadcast.host_confidences)
        self.address = ctypes.addressof(async_step)
        self.reached = torch.get_device_module(device).Event()
        self.keys: list[Any] = []

    def complete(self) -> None:
        """Wait for the stream to reach the step, and run it here if the stream has not."""
        self.reached.synchronize()
        if not self.async_step.is_done:
            compile_async_step()[0](self.address)


def _drain(in_flight: collections.deque[_Slot], client: EngineClient, pid: int) -> None:
    """Finish a ring's queued steps. As the ring's finalizer, this keeps their memory alive."""
    if os.getpid() == pid:  # A forked child has no stream.
        try:
            for slot in in_flight:
                slot.complete()
        finally:
            client.call_off_async_steps()


class AsyncStepRing:
    """Queue async steps in a fixed number of slots, and retire them in order."""

    def __init__(
        self,
        client: EngineClient,
        broadcast: DraftBroadcast,
        device: torch.device,
        steps_in_flight: int,
        logger: logging.Logger,
    ) -> None:
        self.out_of_sync: set[Hashable] = set()  # These get no drafts until they are resumed.
        self._client, self._broadcast, self._logger = client, broadcast, logger
        self._device, self._backend = device, torch.get_device_module(device)
        self._callback = compile_async_step()[1]
        self._launch: streams.Launcher | None = None
        self._free = [_Slot(broadcast, device) for _ in range(steps_in_flight + 1)]
        self._in_flight: collections.deque[_Slot] = collections.deque()  # The oldest is first.
        self.close = weakref.finalize(self, _drain, self._in_flight, client, os.getpid())

    def choose_ordering(self, fault: str | None) -> None:
        """Use the stream if it passes a self-test, unless the caller knows of a `fault`."""
        if fault is None:
            try:
                self._launch = streams.host_launcher(self._device)
                self._test_stream(self._launch)
            except OSError as error:
                self._launch, fault = None, str(error)
        if self._launch:
            self._logger.info("ngramd drafts on the device's stream, so the host runs ahead")
        else:
            self._logger.info("ngramd makes the host wait for each step's tokens: %s", fault)

    def step(self, sampled: torch.Tensor, keys: list[Any], handles: list[int], k: int) -> None:
        """Queue a step. Later work on the stream finds its drafts in the broadcast's tensor."""
        try:
            self._queue(sampled, keys, handles, k)
        except OSError as error:
            self._launch = None
            self._logger.error("ngramd makes the host wait from now on: %s", error)
        if k:
            self.run_deferred()
            self._broadcast.upload()

    def make_room(self) -> None:
        """Retire steps before each call to the client. Wait only if the device is far behind."""
        slots = self._in_flight
        while slots and (slots[0].async_step.is_done or not self._free or self._client.is_crowded):
            self._retire_oldest()

    def run_deferred(self) -> None:
        """Run the queued steps if no stream will. Steps with a k of 0 stay queued until then."""
        if not self._launch:
            self.retire_all()

    def retire_all(self) -> None:
        while self._in_flight:
            self._retire_oldest()

    def _queue(self, sampled: torch.Tensor, keys: list[Any], handles: list[int], k: int) -> None:
        slot = self._free[-1]
        async_step, slot.keys = slot.async_step, keys
        async_step.batch, async_step.k = len(handles), k
        async_step.handles[: len(handles)] = handles
        slot.view(len(sampled)).copy_(sampled, non_blocking=True)
        self._client.queue_async_step(async_step)
        self._in_flight.append(self._free.pop())
        try:
            if self._launch:
                self._launch(self._callback, slot.address)
        finally:
            slot.reached.record(self._backend.current_stream(self._device))

    def _retire_oldest(self) -> None:
        slot = self._in_flight[0]
        if not slot.async_step.is_done:
            slot.complete()
        self._free.append(self._in_flight.popleft())
        async_step = slot.async_step
        if async_step.rows_out_of_sync:
            rows = zip(slot.keys, async_step.handles[: async_step.batch], strict=True)
            self.out_of_sync.update(key for key, handle in rows if handle < 0)
        self._client.retire_async_step(async_step)

    def _test_stream(self, launch: streams.Launcher) -> None:
        """Raise `OSError` unless an async step runs after the copy down and before the copy up."""
        for pause_s in _PAUSES_S:
            was_ahead, was_in_order = self._queue_behind_pause(launch, pause_s)
            if not was_in_order:
                raise OSError("the stream's self-test failed: a copy ran out of order")
            if was_ahead:
                return
        raise OSError("the stream's self-test failed: the host cannot run ahead of the stream")

    def _queue_behind_pause(self, launch: streams.Launcher, pause_s: float) -> tuple[bool, bool]:
        """Pause the stream and queue a step. Return whether the host ran ahead, and order held.

        A copy that does not wait its turn runs during the pause, and so carries zeros. Without the
        pause, it might happen to run late enough to pass.
        """
        slot = self._free[-1]
        sampled = transfers.new_buffer((slot.async_step.k_max + 3,), torch.int32, self._device)
        slot.view(len(sampled)).numpy()[:] = self._broadcast.host_tokens[0, 0] = 0
        request = self._client.open([0])
        try:
            started_s = time.monotonic()
            streams.pause(launch, pause_s)
            sampled.fill_(1)  # This history length is wrong, so the step must report a mismatch.
            self._queue(sampled, [None], [request], 1)
            self._broadcast.upload()
            has_run = self._broadcast.host_tokens[0, 0] == PADDING  # A signal ends a pause.
            was_ahead = not has_run and time.monotonic() - started_s < pause_s / 2
            ((token,),) = self._broadcast.drafts(1, 1).tokens.tolist()
            return was_ahead, token == PADDING and slot.async_step.rows_out_of_sync == 1
        finally:
            self.retire_all()
            self._client.finish(request)
            self.out_of_sync.clear()


def _span(array: NDArray[Any]) -> Span:
    return Span(array.ctypes.data, array.size)
