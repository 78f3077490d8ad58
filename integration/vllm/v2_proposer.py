"""Adapt ngramd to vLLM's V2 model runner, as `method="ngramd"`. This has not run on a GPU.

It imports nothing of vLLM. `v2_speculator.py` combines it with vLLM's base class.
"""

import re
from collections.abc import Callable
from typing import Any, Final

import torch
import torch.distributed as dist

from ngramd.integration.core.adapter import AdapterCore
from ngramd.integration.core.async_steps import AsyncStepRing
from ngramd.integration.distributed.async_broadcast import AsyncBroadcast
from ngramd.integration.vllm.engine import (
    describe_engine,
    describe_sampling,
    is_in_lockstep,
    logger,
)
from ngramd.integration.vllm.frames import find_new_request
from ngramd.integration.vllm.graphs import find_graph_batches
from ngramd.integration.vllm.heads import read_head_len
from ngramd.integration.vllm.options import read_v2_options
from ngramd.integration.vllm.plans import PlannedIds, StepPlan
from ngramd.integration.vllm.v2_rows import RowReader
from ngramd.shm.client.governor.verifier import Verifier, choose_widths

# Warm-up requests are known by id. `reset_state` follows a warm-up, but there may not be one.
_WARM_UP_ID: Final = re.compile("_.*warmup")
_CONFIDENTIAL_FAULT: Final = (
    "under Confidential Computing, vLLM's copies do not keep the stream's order"
)


class V2Proposer:
    """Propose drafts for the V2 runner. Every TP rank of the last pipeline stage has one."""

    def __init__(
        self,
        vllm_config: Any,
        device: torch.device,
        req_states: Any,
        group: dist.ProcessGroup | None,
        send: Callable[[torch.Tensor], object] | None = None,
        is_confidential: bool = False,
    ) -> None:
        """Attach on rank 0. `AsyncBroadcast` explains `group` and `send`."""
        speculative = vllm_config.speculative_config
        options = read_v2_options(speculative)
        is_adaptive = speculative.enable_adaptive_verification
        batch_max = vllm_config.scheduler_config.max_num_seqs
        self._k_max = k_max = speculative.num_speculative_tokens
        has_confidences = is_adaptive or read_head_len(speculative) > 0
        self._broadcast = AsyncBroadcast(group, (batch_max, k_max), device, has_confidences, send)
        self._vllm_config, self._is_governed = vllm_config, options.is_governed
        self._graph_batches: dict[int, int] = {}
        # Drafts need no length limit: unused positions are filled anyway, and the scheduler cuts.
        engine = describe_engine(vllm_config, None, self._describe_verifier())
        self._core = AdapterCore(engine, options, self._broadcast)
        self._async_steps: AsyncStepRing | None = None
        with self._broadcast.shared_failure():
            if self._core.is_attached:
                self._async_steps = self._new_ring(device, vllm_config.max_concurrent_batches)
                fault = None if options.stream_ordered else "stream_ordered is false"
                self._async_steps.choose_ordering(_CONFIDENTIAL_FAULT if is_confidential else fault)
        # vLLM reads these two.
        self.enable_adaptive_verification = is_adaptive
        self.draft_token_confidence_probs = self._broadcast.confidences
        self._rows = RowReader(req_states, batch_max, k_max, device)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """Tell the governor which steps will have a full graph. Drafting itself needs no graph."""
        config = self._vllm_config
        if self._async_steps and self._is_governed and not self.enable_adaptive_verification:
            query_lens = config.get_decode_cudagraph_query_lens(self._k_max + 1)
            compilation = config.compilation_config
            self._graph_batches = find_graph_batches(compilation, cudagraph_mode, query_lens)
            self._async_steps.retire_all()
            self._core.client.govern(self._describe_verifier())

    def attach_plan(self, output: Any) -> None:
        """Add the governor's plan to a step's `ModelRunnerOutput`. Any thread may call."""
        if self._async_steps:
            with self._core.guard("ngramd has no plan for this step"):
                if found := self._async_steps.await_plan(output.req_ids):
                    plan, *lengths = found
                    planned = PlannedIds(output.req_ids)
                    planned.plan = StepPlan(
                        plan.width, plan.first_len, plan.first_mixed_len, plan.rest_steps, *lengths
                    )
                    output.req_ids = planned

    def add_request(self, req_index: int, new_req_data: Any = None) -> None:
        """Open a request that is new, has streamed input, or is back from preemption."""
        with self._core.guard("ngramd will not draft for a request"):
            if not (self._async_steps and self._core.is_attached):
                return
            request = new_req_data or find_new_request()  # vLLM 0.34 gives no data.
            if request is None:
                logger.error(
                    "ngramd cannot see this vLLM's requests, and drafts none. Upgrade both."
                )
                return
            self._async_steps.make_room()
            key, history = request.req_id, request.prefill_token_ids
            if len(history) > request.prompt_len and self._core.is_open(key):
                self._core.resume(key, history)  # A step in flight may have been thrown away.
                return
            self._core.finish(key)  # The old history must go, even if what follows fails.
            sampling = None if _WARM_UP_ID.match(key) else describe_sampling(request)
            # The daemon indexes the prompt during the prefill. vLLM changes only the list's end.
            self._core.open(key, history, request.prompt_len, sampling, borrow=True)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        with self._core.guard("ngramd could not end a request"):
            if self._async_steps and self._core.is_attached:
                for request_id in finished_req_ids:
                    self._async_steps.make_room()
                    self._async_steps.out_of_sync.discard(request_id)
                    self._core.finish(request_id)
                if self._core.is_idle():
                    self._async_steps.run_deferred()

    def reset_state(self) -> None:
        with self._core.guard("ngramd could not end its requests"):
            if self._async_steps and self._core.is_attached:
                self._async_steps.retire_all()
                self._async_steps.out_of_sync.clear()
                self._core.finish_all()

    def shutdown(self) -> None:
        if self._async_steps:
            with self._core.guard("ngramd could not wait for its last steps"):
                self._async_steps.close()
        self._core.close()

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        num_rejected: Any,
        *_unused: Any,
        dp_sync_state: Any = None,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **_also_unused: Any,
    ) -> torch.Tensor:
        """Return the drafts. In a step that has none they are stale, and vLLM verifies none."""
        batch = input_batch.num_reqs
        if dummy_run:
            return self._broadcast.tokens(batch)
        k = self._k_max if num_speculative_tokens is None else num_speculative_tokens
        samples = samples_any(input_batch)  # Every rank knows both, so all skip the same steps.
        if self._async_steps and self._core.is_attached:
            try:
                self._queue_step(
                    self._async_steps, input_batch, num_sampled, dp_sync_state, k, samples
                )
            except Exception:
                logger.exception("ngramd has no drafts for this step")
                self._broadcast.clear(batch)
        if k and samples:
            # Only this may raise: the engine's group is broken then, and its ranks would disagree.
            self._broadcast.send(batch)
        return self._broadcast.tokens(batch)

    def _new_ring(self, device: torch.device, depth: int) -> AsyncStepRing:
        return AsyncStepRing(self._core.client, self._broadcast, device, depth, logger)

    def _describe_verifier(self) -> Verifier:
        config = self._vllm_config
        is_lockstep = is_in_lockstep(config.parallel_config, config.model_config)
        is_adaptive = config.speculative_config.enable_adaptive_verification
        widths = dict.fromkeys(
            choose_widths(self._k_max, read_head_len(config.speculative_config))
            if is_lockstep
            else (),
            0,
        )
        return Verifier(
            widths | self._graph_batches,
            is_ragged=not is_lockstep,
            has_scheduler=True,
            # Adaptive verification cuts each draft by its own confidences, on the device.
            runs_ahead=bool(config.scheduler_config.async_scheduling) and not is_adaptive,
            tokens_max=config.scheduler_config.max_num_batched_tokens,
        )

    def _read_shape(self, input_batch: Any, dp_sync_state: Any) -> tuple[int, int, int, bool]:
        """Return the arguments of `describe_step` for the step that has just been queued."""
        batch, verified = input_batch.num_reqs, input_batch.num_draft_tokens
        tokens, width = input_batch.num_tokens, verified // batch
        is_uniform = tokens == batch + verified == batch * input_batch.num_scheduled_tokens.max()
        if (
            dp_sync_state and dp_sync_state.uniform_token_count is None
        ):  # The slowest sets the pace.
            tokens, is_uniform = int(dp_sync_state.num_tokens_across_dp.max()), False
        has_graph = is_uniform and batch <= self._graph_batches.get(width, 0)
        missed = bool(self._graph_batches) and not has_graph
        return batch, verified, max(tokens - batch - verified, 0), missed

    def _queue_step(
        self,
        async_steps: AsyncStepRing,
        input_batch: Any,
        counts: torch.Tensor,
        dp_sync_state: Any,
        k: int,
        samples: bool,
    ) -> None:
        """Queue rank 0's async step, unless no row `samples` anything."""
        core, keys = self._core, input_batch.req_ids
        if self._is_governed:
            async_steps.describe_step(*self._read_shape(input_batch, dp_sync_state))
        async_steps.make_room()
        if not samples:
            core.client.flush()
            return
        for row, key in enumerate(keys if async_steps.out_of_sync else ()):
            if key in async_steps.out_of_sync and core.is_open(key):
                async_steps.out_of_sync.remove(key)
                core.resume(key, self._rows.read_old_history(input_batch, counts, row))
        async_steps.step(self._rows.gather(input_batch, counts), keys, core.handles_of(keys), k)


def samples_any(input_batch: Any) -> bool:
    """Return whether any row samples, which a chunk of a prefill does only if it is the last."""
    if not input_batch.is_prefilling_np.all():
        return True
    reached = input_batch.num_computed_prefill_tokens_np + input_batch.num_scheduled_tokens
    return bool((reached >= input_batch.prefill_len_np).any())
