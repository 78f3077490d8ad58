"""Queue a host C function on a device's stream. This has not run on a GPU."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

# A launcher takes a stream, and the addresses of a function and its argument. It raises `OSError`
# on failure.
Launcher: TypeAlias = Callable[[Any, int, int], None]


def host_launcher(device: torch.device) -> Launcher:
    """Return a launcher for the device's streams, which must be CUDA's or HIP's."""
    if device.type != "cuda":
        raise OSError(f"the device {str(device)!r} has no CUDA stream")
    # Through torch's own library, HIP's function is found in the runtime that owns the stream.
    library, name = ("libcuda.so.1", "cuLaunchHostFunc")
    if torch.version.hip:
        library, name = torch._C.__file__, "hipLaunchHostFunc"
    try:
        launch_host_function = ctypes.CDLL(library)[name]
    except AttributeError as error:
        raise OSError(str(error)) from None
    launch_host_function.argtypes = [ctypes.c_void_p] * 3

    def launch(stream: Any, function: int, argument: int) -> None:
        if status := launch_host_function(stream.cuda_stream, function, argument):
            raise OSError(f"{name} gave the error {status}")

    return launch


def new_stream(device: torch.device) -> Any:
    backend = torch.get_device_module(device)
    return backend.Stream() if device.type == "cpu" else backend.Stream(device)


def pause(launch: Launcher, stream: Any, seconds: float) -> None:
    """Make the stream, and not its host, sleep for under a second."""
    usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value
    assert usleep
    launch(stream, usleep, int(seconds * 1e6))


class Stopwatch:
    """Time some work on the device's current stream as often as that needs no wait.

    On a CPU `last_ns` stays 0, since nothing can run beside such work.
    """

    def __init__(self, device: torch.device) -> None:
        self.last_ns = 0
        backend, count = torch.get_device_module(device), 2 * (device.type != "cpu")
        self._events = [backend.Event(enable_timing=True) for _ in range(count)]
        self._is_running = self._has_reading = False

    def start(self) -> None:
        if self._has_reading and self._events[1].query():
            self.last_ns = int(self._events[0].elapsed_time(self._events[1]) * 1e6)
            self._has_reading = False
        if self._events and not self._has_reading:
            self._events[0].record()
            self._is_running = True

    def stop(self) -> None:
        if self._is_running:
            self._events[1].record()
            self._is_running, self._has_reading = False, True
