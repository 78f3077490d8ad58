"""Queue a host C function on a device's stream. This has not run on a GPU."""

import ctypes
from collections.abc import Callable
from typing import TypeAlias

import torch

# A launcher takes the addresses of a function and its argument, and raises `OSError` on failure.
Launcher: TypeAlias = Callable[[int, int], None]


def host_launcher(device: torch.device) -> Launcher:
    """Return a launcher for the device's current stream. Raise `OSError` unless it is CUDA's."""
    if device.type != "cuda" or torch.version.cuda is None:
        raise OSError(f"the device {str(device)!r} has no CUDA stream")
    launch_host_function = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
    launch_host_function.argtypes = [ctypes.c_void_p] * 3

    def launch(function: int, argument: int) -> None:
        stream = torch.cuda.current_stream(device).cuda_stream
        if status := launch_host_function(stream, function, argument):
            raise OSError(f"cuLaunchHostFunc gave the error {status}")

    return launch


def pause(launch: Launcher, seconds: float) -> None:
    """Make the stream, and not its host, sleep for under a second."""
    usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value
    assert usleep
    launch(usleep, int(seconds * 1e6))
