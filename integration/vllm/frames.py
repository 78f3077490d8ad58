"""Read from vLLM's stack frames what its hooks do not pass. No other module inspects frames."""

import inspect
from collections.abc import Iterator
from typing import Any, Final

from ngramd.integration.vllm.generations import UnsupportedVllmError

_V1_FIX: Final = (
    "ngramd.integration.VllmProposer needs the V1 model runner of vLLM 0.22 to 0.33. "
    "`ngramd vllm-config` prints the flags for the vLLM that is installed."
)


def find_runner(vllm_config: Any) -> Any:
    """Return the V1 runner. Call this while it is building its proposer.

    The runner alone knows which request is in which row: samples of one prompt can share their
    length and their last tokens.
    """
    for variables in _callers_variables():
        owner = variables.get("self")
        if getattr(owner, "vllm_config", None) is vllm_config and hasattr(owner, "max_num_reqs"):
            return owner
    raise UnsupportedVllmError(f"no model runner is building this proposer. {_V1_FIX}")


def check_runner(runner: Any) -> None:
    """Raise unless the runner lists its requests. Call this once it is built."""
    has_rows = hasattr(getattr(runner, "input_batch", None), "req_ids")
    if not has_rows or not isinstance(getattr(runner, "requests", None), dict):
        raise UnsupportedVllmError(f"{type(runner).__name__} does not list its requests. {_V1_FIX}")


def find_scheduled_k() -> int:
    """Return this step's k, which vLLM passes only to its own proposers. Call it in `propose`."""
    for variables in _callers_variables():
        if "scheduler_output" in variables:
            return int(variables["scheduler_output"].num_spec_tokens_to_schedule)
    raise UnsupportedVllmError(f"no scheduler output led to this call. {_V1_FIX}")


def find_new_request() -> Any:
    """Return the request data that vLLM 0.34 does not pass to `add_request`, or None."""
    for variables in _callers_variables():
        if "new_req_data" in variables:
            return variables["new_req_data"]
    return None


def _callers_variables() -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("ngramd."):
            yield frame.f_locals
