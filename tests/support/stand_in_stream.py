"""Mimic a CUDA stream's ordering with no GPU: a real thread runs what is queued, late."""

import contextlib
import ctypes
import functools
import queue
import threading
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ngramd.integration.core import streams

_HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# These read no tensor's values. Nor does `__getitem__`, as the adapter uses it.
_IMMEDIATE = {
    *("tensor", "zeros", "arange", "view", "unbind", "dim", "numel"),
    *("__get__", "__getitem__", "__len__"),
}
# These make a new tensor, whose shape does not depend on any value.
_NEW_RESULT = {"ne", "__ne__", "lt", "__lt__", "argmax", "gather", "int"}
_TIMEOUT_S = 100


class StandInStream(TorchFunctionMode):
    """Torch calls that write to a tensor are queued. Any that reads one waits for the queue."""

    def __init__(self):
        super().__init__()
        self._gates = set()
        self._work = queue.SimpleQueue()
        self._errors = []

    @contextlib.contextmanager
    def running(self):
        with (
            self._working(),
            mock.patch.object(streams, "host_launcher", return_value=self.launch),
            mock.patch.object(torch.cpu, "Event", functools.partial(_Event, self)),
            self,
        ):
            yield self

    @contextlib.contextmanager
    def _working(self):
        thread = threading.Thread(target=self._run)
        thread.start()
        try:
            yield self
        finally:
            for gate in list(self._gates):
                self._open(gate)
            self._work.put(None)
            thread.join()
        assert self._errors == []

    def wait_stream(self, other):
        reached = threading.Lock()
        reached.acquire()
        other.call(reached.release)
        self.call(_pass, reached)

    def call(self, function, *arguments, **options):
        self._work.put((function, arguments, options))

    def launch(self, _stream, function, argument):
        self.call(_HOST_FUNCTION(function), argument)

    def hold(self):
        """Block all later work until the returned function is called."""
        gate = threading.Lock()
        gate.acquire()
        self._gates.add(gate)
        self.call(_pass, gate)
        return functools.partial(self._open, gate)

    def mark(self):
        """Return a function that waits until all that is queued by now has run."""
        reached = threading.Lock()
        reached.acquire()
        self.call(reached.release)
        gates = set(self._gates)

        def wait():
            if gates & self._gates:  # Not an Exception, which the adapter would only log.
                pytest.fail("the host waits for tokens that are not sampled yet")
            _pass(reached)

        return wait

    def __torch_function__(self, function, _types, arguments=(), options=None):
        options, name = options or {}, function.__name__
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if "out" in options or is_in_place:
            self.call(function, *arguments, **options)
            return options.get("out", arguments[0])
        if name in _NEW_RESULT:
            blanks = (torch.zeros_like(one) if torch.is_tensor(one) else one for one in arguments)
            result = function(*blanks, **options)
            self.call(lambda: result.copy_(function(*arguments, **options)))
            return result
        if name not in _IMMEDIATE:
            self.mark()()
        return function(*arguments, **options)

    def _open(self, gate):
        if gate in self._gates:
            self._gates.remove(gate)
            gate.release()

    def _run(self):
        while work := self._work.get():
            function, arguments, options = work
            try:
                function(*arguments, **options)
            except Exception as error:
                self._errors.append(error)


class StandInStreams(TorchFunctionMode):
    """Mimic a device whose side streams each have a thread of their own."""

    def __init__(self):
        super().__init__()
        self.main = self._current = StandInStream()

    @contextlib.contextmanager
    def running(self):
        with contextlib.ExitStack() as stack:
            replacements = [
                (streams, "new_stream", lambda _: stack.enter_context(StandInStream()._working())),
                (streams, "host_launcher", lambda _: lambda one, *call: one.launch(one, *call)),
                (torch.cpu, "Event", functools.partial(_Event, None)),
                (torch.cpu, "current_stream", lambda _: self._current),
                (torch.cpu, "stream", self._using),
            ]
            for replacement in replacements:
                stack.enter_context(mock.patch.object(*replacement))
            with self.main._working(), self:
                yield self

    @contextlib.contextmanager
    def _using(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def __torch_function__(self, *call, **options):
        return self._current.__torch_function__(*call, **options)


class _Event:
    def __init__(self, stream):
        self._stream, self._await = stream, lambda: None

    def record(self, stream=None):
        self._await = (self._stream or stream).mark()

    def synchronize(self):
        self._await()


def _pass(gate):
    assert gate.acquire(timeout=_TIMEOUT_S), "the stream and the host wait for each other"
    gate.release()
