"""Copies between the host and a device, through pinned memory that is allocated once.

None of this has run on a GPU. Any device but `HOST` takes this path, so "cpu:0" tests it.
"""

import functools
from typing import Any, Final

import torch
from numpy.typing import NDArray

HOST: Final = torch.device("cpu")
CACHED_VIEWS_MAX: Final = 1024  # To slice a tensor takes longer than to draft.


@torch.inference_mode(False)  # Or it could be written in that mode alone.
def new_buffer(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, pin_memory: bool = False
) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=device, pin_memory=pin_memory)


class Download:
    """From the device to the host."""

    def __init__(self, size_bytes: int, device: torch.device) -> None:
        self.size_bytes = size_bytes
        pinned = new_buffer((size_bytes,), torch.uint8, HOST, pin_memory=device.type != HOST.type)

        # In the source's own type, or torch would convert it in a temporary tensor.
        @functools.lru_cache(CACHED_VIEWS_MAX)
        def view(shape: torch.Size, dtype: torch.dtype) -> tuple[torch.Tensor, NDArray[Any]]:
            tensor = pinned[: shape.numel() * dtype.itemsize].view(dtype).view(shape)
            return tensor, tensor.numpy()

        self._view = view

    def read(self, source: torch.Tensor) -> NDArray[Any]:
        """Wait for the device. The next call writes over the result."""
        tensor, array = self._view(source.shape, source.dtype)
        tensor.copy_(source)
        return array


class Upload:
    """From `array` to a tensor on the device. Call `wait`, then write `array`, then `send`."""

    def __init__(self, target: torch.Tensor, device: torch.device) -> None:
        self._target = target
        self._pinned = new_buffer(target.shape, target.dtype, HOST, device.type != HOST.type)
        self.array = self._pinned.numpy()
        self._backend = torch.get_device_module(device)
        self._copied = self._backend.Event()

    def wait(self) -> None:
        """Return once the device has read what was last sent, which is at once in most engines."""
        self._copied.synchronize()

    def send(self) -> None:
        self._target.copy_(self._pinned, non_blocking=True)
        self._copied.record(self._backend.current_stream(self._target.device))
