"""Make vLLM's scheduler verify only the draft positions that the governor has planned.

The V2 runner verifies as many positions as a request has in `spec_token_ids`. The scheduler would
give each request all k.
"""

import functools
import statistics
from collections.abc import Sequence
from typing import Any, Final

from ngramd.integration.core.request_options import read_limit
from ngramd.integration.vllm.engine import is_in_lockstep, logger
from ngramd.integration.vllm.graphs import has_own_positions
from ngramd.integration.vllm.heads import read_head_len
from ngramd.integration.vllm.options import read_v2_options
from ngramd.integration.vllm.plans import PlannedIds, StepPlan
from ngramd.shm.client.governor.verifier import RAGGED

_NO_REQUESTS: Final = -1  # An idle replica gives this in place of a width.


@functools.cache
def govern_schedulers() -> None:
    """Mix `Governed` into each scheduler of an engine that uses ngramd, whatever its class."""
    from vllm.v1.core.sched.scheduler import Scheduler

    def create(base: type, *arguments: Any, **options: Any) -> object:
        if any(map(has_own_positions, (*arguments, *options.values()))) and not issubclass(
            base, Governed
        ):
            base = type(base.__name__, (Governed, base), {})
        return object.__new__(base)

    Scheduler.__new__ = staticmethod(create)


class DraftLengths:
    """Keep the latest plan, and give each request its length by it."""

    def __init__(self, vllm_config: Any) -> None:
        speculative, parallel = vllm_config.speculative_config, vllm_config.parallel_config
        self.k = k = speculative.num_speculative_tokens
        self._tokens_max = vllm_config.scheduler_config.max_num_batched_tokens
        self._is_adaptive = speculative.enable_adaptive_verification
        options = read_v2_options(speculative)
        self.is_governed = options.is_governed
        # Each rank then runs a scheduler, and they must all decide alike.
        self._is_replicated = parallel.distributed_executor_backend == "external_launcher"
        # Replicas in lockstep have a full graph only if they agree. Before 0.36 they cannot talk.
        self.agreed_width = k if is_in_lockstep(parallel, vllm_config.model_config) else None
        has_graphs = vllm_config.compilation_config.cudagraph_mode.separate_routine()
        self._is_uniform = has_graphs and not self.is_governed
        is_fixed = options.mode == "on" and not self.is_governed
        self.plan = StepPlan(RAGGED, k, k) if is_fixed else StepPlan(0, 0, 0)
        self.rest_steps, self._was_resting = 0, False
        # The second is what a draft head drafted in the last step. Those positions are never cut.
        self.head_len_max = self.head_len = read_head_len(speculative)
        self.limits: dict[str, int] = {}
        self._lengths: dict[str, int] = {}
        self._mixed_lengths: dict[str, int] = {}

    def shorten(self, requests: Sequence[Any], is_mixed: bool) -> None:
        """Cut the requests' drafts for the next step, which has a prefill if `is_mixed`."""
        plan, lengths, limits = self.plan, self._lengths, self.limits
        default = plan.first_len
        if self._is_adaptive:  # vLLM cuts them again on the device, but budgets for these lengths.
            lengths, default = {}, max(self._tokens_max // max(len(requests), 1) - 1, 1)
            default *= not self._was_resting
        elif self.agreed_width is not None:
            lengths, limits, default = {}, {}, self.agreed_width
        elif is_mixed:
            lengths, default = self._mixed_lengths, plan.first_mixed_len
        elif plan.width != RAGGED or self._is_uniform:
            # One shorter row would cost all the others their graph.
            lengths, limits = {}, limits if len(requests) == 1 else {}
            default = plan.first_len if self._is_uniform else plan.width
        for request in requests:
            if request.spec_token_ids:
                length = lengths.get(request.request_id, default)
                if limits:
                    length = min(length, limits.get(request.request_id, length))
                # Requests share this list, so it must not be edited.
                request.spec_token_ids = request.spec_token_ids[: max(length, self.head_len)]

    def take_rest(self) -> bool:
        """Return whether this step is one of a rest, in which no drafts are asked for."""
        if self.rest_steps == 0 or self.agreed_width:
            return False
        self.rest_steps -= 1
        return True

    def read_plan(self, request_ids: list[str]) -> None:
        plan = request_ids.plan if isinstance(request_ids, PlannedIds) else None
        if self._is_replicated:
            plan = _share(plan)
        if plan:
            self._was_resting = plan.rest_steps > 0
        if plan and plan.rest_steps:
            self.rest_steps, plan = plan.rest_steps, StepPlan(0, 0, 0)
            self._lengths.clear()
            self._mixed_lengths.clear()
        elif plan:
            self.rest_steps = 0
            self._lengths.update(zip(request_ids, plan.lengths, strict=True))
            self._mixed_lengths.update(zip(request_ids, plan.mixed_lengths, strict=True))
        self.plan = plan or self.plan

    def forget(self, request_ids: set[str]) -> None:
        for request_id in request_ids:
            self._lengths.pop(request_id, None)
            self._mixed_lengths.pop(request_id, None)


def _share(plan: StepPlan | None) -> StepPlan | None:
    """Return the plan of the last pipeline stage's rank 0."""
    from vllm.distributed import get_pp_group, get_tp_group

    stages = get_pp_group()
    plan = get_tp_group().broadcast_object(plan, src=0)
    shared: StepPlan | None = stages.broadcast_object(plan, src=stages.world_size - 1)
    return shared


class Governed:
    """This comes before vLLM's scheduler class, or the user's own, in the order of bases."""

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.draft_lengths = DraftLengths(self.vllm_config)
        self._is_full = False  # Requests wait, but none was admitted, and none has ended since.
        # Without a table, vLLM pads a request whose prompt is all cached to k positions.
        lengths = self.draft_lengths
        if lengths.is_governed and not (self.dynamic_sd_lookup or lengths.head_len_max):
            batches = self.scheduler_config.max_num_seqs + 1
            self.dynamic_sd_lookup = [self.num_spec_tokens] * batches

    def add_request(self: Any, request: Any) -> None:
        extras = request.sampling_params and request.sampling_params.extra_args
        if extras and (limit := read_limit(extras, logger)) is not None:
            self.draft_lengths.limits[request.request_id] = limit
        super().add_request(request)  # type: ignore[misc]

    def _free_request(self: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        self.draft_lengths.limits.pop(request.request_id, None)
        self._is_full = False
        return super()._free_request(request, *arguments, **options)  # type: ignore[misc]

    def schedule(self: Any, *arguments: Any, **options: Any) -> Any:
        running, waiting = self.get_request_counts()
        may_admit = waiting > 0 and running < self.max_num_running_reqs
        is_mixed = may_admit and not self._is_full
        is_mixed = is_mixed or any(request.is_prefill_chunk for request in self.running)
        self.draft_lengths.shorten(self.running, is_mixed)
        # A hybrid is scheduled as its head is, until `_update_after_schedule` adds our positions.
        k = self.num_spec_tokens
        self.num_spec_tokens = self.draft_lengths.head_len_max or k
        try:
            output = super().schedule(*arguments, **options)  # type: ignore[misc]
        finally:
            self.num_spec_tokens = k
        self._is_full = may_admit and not output.scheduled_new_reqs
        return output

    def _update_after_schedule(self: Any, output: Any) -> None:
        lengths = self.draft_lengths
        if lengths.head_len_max and output.num_scheduled_tokens:
            lengths.head_len = output.num_spec_tokens_to_schedule
            output.num_spec_tokens_to_schedule = lengths.k if lengths.head_len else 0
        elif output.num_scheduled_tokens and lengths.take_rest():
            output.num_spec_tokens_to_schedule = 0
        super()._update_after_schedule(output)  # type: ignore[misc]

    def update_from_output(self: Any, scheduler_output: Any, output: Any) -> Any:
        lengths = self.draft_lengths
        # A request's last step may come after its end, but never after the step that says so.
        lengths.forget(scheduler_output.finished_req_ids)
        lengths.read_plan(output.req_ids)
        # From 0.35, vLLM would report all k positions as drafted.
        verified = getattr(output, "num_verified_tokens_per_req", None)
        if verified and lengths.is_governed:
            output.num_drafted_tokens_per_req = verified
        return super().update_from_output(scheduler_output, output)  # type: ignore[misc]

    def collect_dp_state(self: Any) -> Sequence[float] | None:
        state: Sequence[float] | None = super().collect_dp_state()  # type: ignore[misc]
        if not self.draft_lengths.is_governed:
            return state
        return [*(state or ()), self.draft_lengths.plan.width if self.running else _NO_REQUESTS]

    def update_dp_state(self: Any, states: list[list[float]], all_idle: bool) -> None:
        if self.draft_lengths.is_governed:
            if widths := [int(state[-1]) for state in states if state[-1] != _NO_REQUESTS]:
                self.draft_lengths.agreed_width = statistics.median_low(widths)
            states = [state[:-1] for state in states]
        super().update_dp_state(states, all_idle)  # type: ignore[misc]
