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
        thread = threading.Thread(target=self._run)
        thread.start()
        try:
            with (
                mock.patch.object(streams, "host_launcher", return_value=self.launch),
                mock.patch.object(torch.cpu, "Event", functools.partial(_Event, self)),
                self,
            ):
                yield self
        finally:
            for gate in list(self._gates):
                self._open(gate)
            self._work.put(None)
            thread.join()
        assert self._errors == []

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


class _Event:
    def __init__(self, stream):
        self._stream, self._await = stream, lambda: None

    def record(self, _stream=None):
        self._await = self._stream.mark()

    def synchronize(self):
        self._await()


def _pass(gate):
    assert gate.acquire(timeout=_TIMEOUT_S), "the stream and the host wait for each other"
    gate.release()
