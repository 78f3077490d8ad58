"""Make the V2 adapter the `BaseSpeculator` that vLLM builds. This has not run on a GPU."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Final

import torch
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from ngramd.integration.vllm.v2_proposer import V2Proposer

_speculators: Final[weakref.WeakSet[V2Proposer]] = weakref.WeakSet()  # A process may have several.


def describe_ranks() -> tuple[Any, Callable[[torch.Tensor], object], bool]:
    """Return the last three arguments of `V2Proposer`."""
    group = get_tp_group()
    return group.cpu_group, _find_send(group), current_platform.is_confidential_compute()


def send_plans_of(proposer: V2Proposer) -> None:
    """Make each step's output carry the governor's plan to the scheduler."""
    _hook_outputs()
    _speculators.add(proposer)


def _find_send(group: Any) -> Callable[[torch.Tensor], object]:
    """Prefer vLLM's own NCCL communicator, since torch's `device_group` would set up a second."""
    communicator = group.device_communicator
    if getattr(getattr(communicator, "pynccl_comm", None), "disabled", True):
        return functools.partial(group.broadcast, src=0)  # vLLM then uses that group itself.
    return functools.partial(communicator.broadcast, src=0)


@functools.cache
def _hook_outputs() -> None:
    get_output = AsyncOutput.get_output

    @functools.wraps(get_output)
    def get_planned_output(pending: Any) -> Any:
        output = get_output(pending)
        with gpu_sync_allowed():
            for speculator in _speculators:
                speculator.attach_plan(output)
        return output

    AsyncOutput.get_output = get_planned_output


class NgramdSpeculator(V2Proposer, BaseSpeculator):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states, *describe_ranks())
        send_plans_of(self)

    def capture(self) -> None:
        """Do nothing, since there are no graphs to capture."""

    def propose(self, *arguments: Any, **options: Any) -> torch.Tensor:
        with gpu_sync_allowed():  # VLLM_GPU_SYNC_CHECK would otherwise flag our waits.
            return super().propose(*arguments, **options)

    def shutdown(self) -> None:
        super().shutdown()
        BaseSpeculator.shutdown(self)
