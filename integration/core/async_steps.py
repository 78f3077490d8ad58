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
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ngramd.integration.core import streams
from ngramd.integration.distributed import transfers
from ngramd.integration.distributed.async_broadcast import AsyncBroadcast
from ngramd.shm.client.async_step import AsyncStep, compile_async_step
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.client.governor.costs import Shape
from ngramd.shm.client.governor.state import Plan
from ngramd.shm.native.memory import Span
from ngramd.shm.native.structs import allocate

# The self-test pauses the stream for each of these times in turn, until the host gets ahead of it.
_PAUSES_S: Final = (0.02, 0.2, 0.9)


class Sampled(NamedTuple):
    """A step's new tokens, in int32 tensors on the device. See `AsyncStep.sampled`."""

    packed: torch.Tensor  # Each row's history length, and then each row's last tokens.
    counts: torch.Tensor
    window: int  # How many last tokens a row has.
    verified: NDArray[np.int32] | int  # Each row's draft positions in the step, on the host.


class _Slot:
    """A slot holds one async step and the pinned memory that receives its sampled tokens."""

    def __init__(self, broadcast: AsyncBroadcast, device: torch.device) -> None:
        self._broadcast = broadcast  # The step writes its drafts to this memory.
        is_pinned = device.type != transfers.HOST.type
        shape = (broadcast.batch_max * (broadcast.k_max + 3),)
        pinned = transfers.new_buffer(shape, torch.int32, transfers.HOST, pin_memory=is_pinned)
        self.views = functools.lru_cache(transfers.CACHED_VIEWS_MAX)(
            lambda batch, size: (pinned[:batch], pinned[batch : batch + size])
        )
        self.sampled = pinned.numpy()
        self.async_step = async_step = allocate(AsyncStep)
        async_step.sampled, async_step.message = (
            span_of(self.sampled),
            span_of(broadcast.host_words),
        )
        async_step.k_max, async_step.row_words = broadcast.k_max, broadcast.host_words.shape[1]
        self.lengths = np.ctypeslib.as_array(async_step.lengths)
        self.mixed_lengths = np.ctypeslib.as_array(async_step.mixed_lengths)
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
        broadcast: AsyncBroadcast,
        device: torch.device,
        steps_in_flight: int,
        logger: logging.Logger,
    ) -> None:
        self.out_of_sync: set[Hashable] = set()  # These get no drafts until they are resumed.
        self._client, self._broadcast, self._logger = client, broadcast, logger
        self._device, self._backend = device, torch.get_device_module(device)
        self._callback = compile_async_step()[1]
        self._launch: streams.Launcher | None = None
        self._slots = [_Slot(broadcast, device) for _ in range(steps_in_flight + 1)]
        # Slots take turns, so the engine has read a step's output before its slot is used again.
        self._free = collections.deque(self._slots)
        self._shape = Shape()
        self._side, self._side_is_busy = streams.new_stream(device), False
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

    def describe_step(self, batch: int, verified: int, prefill_tokens: int, missed: bool) -> None:
        """Do as `EngineClient.describe_step`, for the next step that is queued."""
        self._shape = Shape(self._shape.reports + 1, batch, verified, prefill_tokens, missed)

    def step(self, sampled: Sampled, keys: list[Any], handles: list[int], k: int) -> None:
        """Queue a step. Later work on the stream finds its drafts in the broadcast's tensor."""
        self._try_queue(sampled, keys, handles, k)
        if k:
            self._deliver(len(keys))

    def await_plan(self, keys: list[Any]) -> tuple[Plan, list[int], list[int]] | None:
        """Return the plan and the rows' two lengths from the step that was given this very list.

        Any thread may call. It waits for the step, unless that asks for no drafts and has no plan.
        """
        for slot in self._slots:
            if slot.keys is keys and slot.async_step.k:
                slot.reached.synchronize()
                lengths, mixed_lengths = slot.lengths[: len(keys)], slot.mixed_lengths[: len(keys)]
                if slot.async_step.is_done:
                    return slot.async_step.plan, lengths.tolist(), mixed_lengths.tolist()
        return None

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

    def _try_queue(self, sampled: Sampled, keys: list[Any], handles: list[int], k: int) -> None:
        try:
            self._queue(sampled, keys, handles, k)
        except OSError as error:
            self._launch = None
            self._logger.error("ngramd makes the host wait from now on: %s", error)

    def _deliver(self, batch: int) -> None:
        self.run_deferred()
        self._broadcast.upload(batch)

    def _queue(self, sampled: Sampled, keys: list[Any], handles: list[int], k: int) -> None:
        slot, batch = self._free[0], len(handles)
        async_step, slot.keys = slot.async_step, []
        async_step.batch, async_step.k, async_step.window = batch, k, sampled.window
        async_step.shape, self._shape = self._shape, Shape()
        async_step.is_late = not (k or self._launch)
        async_step.handles[:batch], slot.lengths[:batch] = handles, sampled.verified
        counts, packed = slot.views(batch, len(sampled.packed))
        counts.copy_(sampled.counts, non_blocking=True)
        packed.copy_(sampled.packed, non_blocking=True)
        self._client.queue_async_step(async_step)
        self._in_flight.append(self._free.popleft())
        slot.keys = keys
        main = stream = self._backend.current_stream(self._device)
        if self._launch and not k:  # The next step needs nothing of this one, so need not wait.
            stream, self._side_is_busy = self._side, True
            stream.wait_stream(main)
        elif self._side_is_busy:  # Steps must run in their order.
            main.wait_stream(self._side)
            self._side_is_busy = False
        try:
            if self._launch:
                self._launch(stream, self._callback, slot.address)
        finally:
            slot.reached.record(stream)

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
        slot, host_words = self._free[0], self._broadcast.host_words
        ones = transfers.new_buffer((2,), torch.int32, self._device)
        slot.sampled[:] = host_words[0, 0] = 0
        request = self._client.open([0])
        try:
            started_s = time.monotonic()
            streams.pause(launch, self._backend.current_stream(self._device), pause_s)
            # The history length is wrong, so the step reports that, and repeats the last token.
            ones.fill_(1)
            self._queue(Sampled(ones, ones[:1], 1, 0), [None], [request], 1)
            self._broadcast.upload(1)
            has_run = host_words[0, 0] == 1  # A signal ends a pause.
            was_ahead = not has_run and time.monotonic() - started_s < pause_s / 2
            token = self._broadcast.tokens(1).tolist()[0][0]
            return was_ahead, token == 1 and slot.async_step.rows_out_of_sync == 1
        finally:
            self.retire_all()
            self._client.finish(request)
            self.out_of_sync.clear()


def span_of(array: NDArray[Any]) -> Span:
    return Span(array.ctypes.data, array.size)
