"""Carry each request's `cache_salt` from vLLM's scheduler, which has it, to the model runner.

The salt travels as an attribute of the scheduler's `NewRequestData`. No caller can set that, no
two requests share it, and vLLM's logs and crash dumps do not print it. None of these holds for
`SamplingParams.extra_args`.
"""

import functools
from typing import Any, Final

_ATTRIBUTE: Final = "ngramd_cache_salt"
_UNSENT: Final = (
    "vLLM's scheduler did not send its cache_salt. If VLLM_PLUGINS is set, add ngramd to it"
)


def send_salts() -> None:
    """Make this process's scheduler, if it comes to have one, send each request's salt."""
    from vllm.v1.core.sched.output import NewRequestData

    from_request = NewRequestData.from_request.__func__

    @functools.wraps(from_request)
    def with_salt(cls: type, request: Any, *arguments: Any, **options: Any) -> Any:
        data = from_request(cls, request, *arguments, **options)
        if hasattr(request, "cache_salt"):  # This runs in any vLLM, so it must never raise.
            setattr(data, _ATTRIBUTE, request.cache_salt)
        return data

    NewRequestData.from_request = classmethod(with_salt)


def keep_salts(runner: Any) -> None:
    """Make a V1 runner copy each salt to its state for the request, which outlives a preemption."""
    update_states = runner._update_states

    def update_with_salts(scheduler_output: Any) -> Any:
        result = update_states(scheduler_output)
        for data in scheduler_output.scheduled_new_reqs:
            if hasattr(data, _ATTRIBUTE) and data.req_id in runner.requests:
                setattr(runner.requests[data.req_id], _ATTRIBUTE, getattr(data, _ATTRIBUTE))
        return result

    runner._update_states = update_with_salts


def read_salt(request: Any) -> tuple[str | None, str | None]:
    """Return the request's salt, and the reason if it is unknown."""
    return getattr(request, _ATTRIBUTE, None), None if hasattr(request, _ATTRIBUTE) else _UNSENT
