"""Copy between the host and a device, through pinned memory that is allocated once.

None of this has run on a GPU. Any device but `HOST` takes this path, so "cpu:0" tests it.
"""

import functools
from typing import Any, Final

import torch
from numpy.typing import NDArray

HOST: Final = torch.device("cpu")
CACHED_VIEWS_MAX: Final = 1024  # Views are cached, as slicing a tensor takes longer than drafting.


@torch.inference_mode(False)  # A tensor made in inference mode is writable only in that mode.
def new_buffer(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, pin_memory: bool = False
) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=device, pin_memory=pin_memory)


class Download:
    """Copy tensors of up to `size_bytes` from the device to the host."""

    def __init__(self, size_bytes: int, device: torch.device) -> None:
        self.size_bytes = size_bytes
        pinned = new_buffer((size_bytes,), torch.uint8, HOST, pin_memory=device.type != HOST.type)

        # The view has the source's dtype, or torch would convert through a temporary tensor.
        @functools.lru_cache(CACHED_VIEWS_MAX)
        def view(shape: torch.Size, dtype: torch.dtype) -> tuple[torch.Tensor, NDArray[Any]]:
            tensor = pinned[: shape.numel() * dtype.itemsize].view(dtype).view(shape)
            return tensor, tensor.numpy()

        self._view = view

    def read(self, source: torch.Tensor) -> NDArray[Any]:
        """Wait for the device and return a copy of `source`, which the next call overwrites."""
        tensor, array = self._view(source.shape, source.dtype)
        tensor.copy_(source)
        return array


class Upload:
    """Copy `array` to a tensor on the device. Call `wait`, then write `array`, then call `send`."""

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
