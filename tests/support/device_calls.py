"""Count what a step asks of its device, on a GPU or with "cpu:0" standing in for one."""

import collections
import contextlib
import re
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ngramd.integration.distributed import transfers

STAND_IN = torch.device("cpu:0")
_WAITS = {"cpu", "numpy", "tolist", "item", "to", "__array__", "__bool__", "__int__", "__index__"}


def _storages(values):
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


class DeviceCalls(TorchFunctionMode):
    """Build the proposer inside `noting_pinned_memory`, and then run steps inside `counting`."""

    def __init__(self, device):
        super().__init__()
        self._is_gpu = device.type == "cuda"
        self._pinned = set()
        self._counts = collections.Counter()

    @contextlib.contextmanager
    def noting_pinned_memory(self):
        new_buffer = transfers.new_buffer

        def note(*arguments, **options):
            buffer = new_buffer(*arguments, **options)
            assert buffer.is_pinned() or not self._is_gpu
            self._pinned |= _storages(buffer)
            return buffer

        with mock.patch.object(transfers, "new_buffer", note):  # Only its own buffers are pinned.
            yield

    @contextlib.contextmanager
    def counting(self):
        """On a GPU, also ask torch itself, which sees inside each call."""
        self._counts = counts = collections.Counter()
        allocations = self._gpu_allocations()
        with self:
            yield counts
        counts += {"allocation": self._gpu_allocations() - allocations}

    def _gpu_allocations(self):
        return torch.cuda.memory_stats()["allocation.all.allocated"] if self._is_gpu else 0

    def __torch_function__(self, function, _types, arguments=(), options=None):
        options = options or {}
        result = function(*arguments, **options)
        is_pinned = [bool(_storages(argument) & self._pinned) for argument in arguments]
        if function.__name__ == "broadcast":
            self._counts["broadcast"] += 1
        elif function.__name__ == "copy_" and is_pinned[0]:
            self._counts["download"] += 1
        elif function.__name__ == "copy_" and is_pinned[1]:
            self._counts["upload" if options.get("non_blocking") else "other wait"] += 1
        elif function.__name__ in _WAITS and not is_pinned[0]:
            self._counts["other wait"] += 1
        elif _storages(result) - _storages((arguments, options)):
            self._counts["allocation"] += 1
        elif "out" in options or re.fullmatch(".*[^_]_", function.__name__):
            self._counts["kernel"] += 1
        return result
