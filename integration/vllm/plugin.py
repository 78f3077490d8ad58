"""Register ngramd with vLLM. Every vLLM process calls this entry point, so it imports little."""

import contextlib
import functools
from typing import Any

from ngramd.integration.vllm import generations
from ngramd.integration.vllm.graphs import capture_widths
from ngramd.integration.vllm.heads import join_heads
from ngramd.integration.vllm.refusals import check_v1_configs
from ngramd.integration.vllm.salts import send_salts


def register() -> None:
    # A vLLM that lacks a hook must still start, since it may not use ngramd at all.
    with contextlib.suppress(generations.UnsupportedVllmError, ImportError, AttributeError):
        if generations.installed_generation() is generations.Generation.V2:
            _register_v2_method()
        else:
            check_v1_configs()
        send_salts()


def _govern_schedulers() -> None:
    """Import the scheduler's hooks only in the process that goes on to build a scheduler."""
    from vllm.config import SchedulerConfig

    find_class = SchedulerConfig.get_scheduler_cls

    @functools.wraps(find_class)
    def hook_first(config: Any) -> Any:
        from ngramd.integration.vllm.scheduler import govern_schedulers

        govern_schedulers()
        return find_class(config)

    SchedulerConfig.get_scheduler_cls = hook_first


def _register_v2_method() -> None:
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    register_speculative_method(
        generations.METHOD, "ngramd.integration.vllm.v2_config.NgramdConfig"
    )
    _govern_schedulers()
    capture_widths()
    join_heads()  # Its hook runs first, and so the others see the hybrid.
