"""Run vLLM's real asynchronous scheduler over a model runner that replays recorded responses."""

import collections
import ctypes
import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Final, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from vllm import EngineArgs, SamplingParams
from vllm.config import CUDAGraphMode
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from benchmarks.engine.devices import Device, Step, ngramd_wait_ms, noise
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.tokenizer import DEFAULT_TOKENIZER
from ngramd.cli.tune.vllm_suffix.proposer import VllmSuffixProposer
from ngramd.integration.distributed.transfers import HOST
from ngramd.integration.vllm.v2_proposer import V2Proposer

BATCH_MAX: Final = 256
CONTEXT_LEN: Final = 32_768
RESPONSE_LEN_MAX: Final = 512
_END_TOKEN: Final = 49_151  # No recorded response has it.
_BLOCK_SIZE: Final = 64
_GRAPH_TOKENS_MAX: Final = 512  # This and the token budget are vLLM's defaults on an H100.
_TOKEN_BUDGET: Final = 8192
KERNELS_MS: Final = 0.03  # A few small kernels and copies.
HOST_FUNCTION_MS: Final = 0.03  # The driver's thread has to wake.


def new_config(speculative: dict[str, Any] | None, additional: dict[str, Any] | None = None) -> Any:
    """Return vLLM's own config, with what it turns off on a CPU turned on again."""
    config = EngineArgs(
        DEFAULT_TOKENIZER,
        skip_tokenizer_init=True,
        hf_overrides={"max_position_embeddings": CONTEXT_LEN},
        max_num_seqs=BATCH_MAX,
        max_num_batched_tokens=_TOKEN_BUDGET,
        block_size=_BLOCK_SIZE,
        speculative_config=speculative,
        additional_config=additional or {},
    ).create_engine_config()
    config.scheduler_config.async_scheduling = True
    config.cache_config.num_gpu_blocks = BATCH_MAX * CONTEXT_LEN // 4 // _BLOCK_SIZE
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config.max_cudagraph_capture_size = _GRAPH_TOKENS_MAX
    config.compilation_config.max_decode_cudagraph_capture_requests = BATCH_MAX
    return config


class Speculator(Protocol):
    def add(self, slot: int, request: Any) -> None: ...
    def finish(self, request_ids: set[str]) -> None: ...
    def add_drafting(self, step: Step, k: int) -> Step: ...
    def propose(self, rows: Any, step: Step, k: int, output: Any) -> NDArray[np.int64]: ...
    def close(self) -> None: ...


class Histories:
    """Hold each request's prompt and whole response. Only `lens` says how far it has come."""

    def __init__(self) -> None:
        self.tokens = np.zeros((BATCH_MAX, CONTEXT_LEN), np.int32)
        self.lens, self.prompt_lens, self.ends = np.zeros((3, BATCH_MAX), np.int32)


def _call_at_once(_stream: Any, function: int, argument: int) -> None:
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)


class Ngramd:
    """This is the real V2 adapter. Its governor sees the device's times, with noise."""

    proposer_class = V2Proposer

    def __init__(self, config: Any, histories: Histories, device: Device, seed: int) -> None:
        states = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=torch.from_numpy(histories.tokens)),
            total_len=SimpleNamespace(gpu=torch.from_numpy(histories.lens)),
        )
        self._proposer = proposer = self.proposer_class(config, HOST, states, None)
        proposer.init_cudagraph_manager(config.compilation_config.cudagraph_mode)
        assert proposer._async_steps
        proposer._async_steps._launch = _call_at_once
        self.finish, self.close = proposer.on_requests_finished, proposer.shutdown
        self._device, self._noise = device, noise(seed)

    def add(self, slot: int, request: Any) -> None:
        self._proposer.add_request(slot, request)

    def add_drafting(self, step: Step, k: int) -> Step:
        # With a k of 0, the host function is on a side stream.
        waited_ms = HOST_FUNCTION_MS + ngramd_wait_ms(step.batch) if k else 0
        return step._replace(drafting_ms=KERNELS_MS + waited_ms)

    def estimate_speedup(self) -> float:
        """Return what the engine would report for the whole run."""
        speed = self._proposer._core.client.read_speed()
        return speed.without_s / speed.with_s if speed.with_s else math.nan

    def _assume_times(self, step_ms: float, wait_ms: float) -> None:
        self._proposer._core.client.assume_times(step_ms * next(self._noise) / 1000, wait_ms / 1000)

    def propose(self, rows: Any, step: Step, k: int, output: Any) -> NDArray[np.int64]:
        proposer = self._proposer
        self._assume_times(self._device.step_ms(step), ngramd_wait_ms(step.batch))
        rows.idx_mapping = torch.from_numpy(rows.idx_mapping_np)
        arguments = rows, None, None, None, None, torch.from_numpy(rows.counts), None
        drafts = proposer.propose(*arguments, num_speculative_tokens=k)
        proposer.attach_plan(output)
        return drafts.numpy()


class VllmSuffix:
    """This is our model of vLLM's `suffix`. Each cache salt has its own corpus, as with ngramd."""

    def __init__(self, histories: Histories) -> None:
        self._histories = histories
        self._proposers: dict[str, VllmSuffixProposer] = collections.defaultdict(VllmSuffixProposer)
        self._open: dict[str, tuple[VllmSuffixProposer, int]] = {}

    def add(self, slot: int, request: Any) -> None:
        proposer = self._proposers[request.ngramd_cache_salt]
        self._open[request.req_id] = proposer, proposer.open(request.prefill_token_ids)

    def finish(self, request_ids: set[str]) -> None:
        for proposer, handle in map(self._open.pop, sorted(request_ids)):
            proposer.finish(handle)

    def add_drafting(self, step: Step, k: int) -> Step:
        return step._replace(drafting_ms=KERNELS_MS)

    def propose(self, rows: Any, step: Step, k: int, output: Any) -> NDArray[np.int64]:
        drafts = np.empty((rows.num_reqs, k), np.int64)
        for row, request_id in enumerate(rows.req_ids):
            proposer, handle = self._open[request_id]
            drafts[row] = proposer.propose([handle], [output.sampled_token_ids[row]], k).tokens
        return drafts

    def close(self) -> None:
        self._proposers.clear()


class Runner:
    """Stand in for the V2 model runner and its device, and record each step."""

    def __init__(self, config: Any, histories: Histories, speculator: Speculator | None) -> None:
        self.steps: list[Step] = []
        self.responses: dict[str, list[int]] = {}
        self._histories, self._speculator = histories, speculator
        self._query_lens = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
        self._drafts = np.zeros((BATCH_MAX, config.num_speculative_tokens), np.int64)
        self._computed = np.zeros(BATCH_MAX, np.int32)
        self._slots: dict[str, int] = {}
        self._free_slots = list(range(BATCH_MAX))

    def execute(self, scheduled: Any) -> Any:
        self._update_requests(scheduled)
        output = ModelRunnerOutput(req_ids=list(scheduled.num_scheduled_tokens))
        if not output.req_ids:
            return output
        rows, histories = self._read_rows(scheduled, output.req_ids), self._histories
        slots, verified = rows.idx_mapping_np, rows.num_draft_tokens_per_req
        width, lens = int(verified.max()), histories.lens[slots]
        truth = histories.tokens[slots[:, None], lens[:, None] + np.arange(width + 1)]
        is_right = self._drafts[slots, :width] == truth[:, :width]
        accepted = np.minimum(np.cumprod(is_right, axis=1).sum(axis=1), verified)
        self._computed[slots] += rows.num_scheduled_tokens - verified + accepted
        rows.counts = ((accepted + 1) * (self._computed[slots] >= lens)).astype(np.int32)
        histories.lens[slots] += rows.counts
        counts = rows.counts.tolist()
        output.sampled_token_ids = [row[:n] for row, n in zip(truth.tolist(), counts, strict=True)]
        k, batch = scheduled.num_spec_tokens_to_schedule, rows.num_reqs
        is_uniform = rows.num_tokens == batch * (width + 1) == batch + rows.num_draft_tokens
        graph_batch = min(self._query_lens.get(width + 1, 0), _GRAPH_TOKENS_MAX // (width + 1))
        step = Step(
            batch,
            rows.num_draft_tokens,
            int(np.clip(histories.ends[slots] - lens, 0, rows.counts).sum()),
            rows.num_tokens - batch - rows.num_draft_tokens,
            int(self._computed[slots].sum()),
            is_uniform and batch <= graph_batch,
        )
        if self._speculator:
            self._drafts[slots, :k] = self._speculator.propose(rows, step, k, output)[:, :k]
            self._drafts[slots, k:] = -1
            step = self._speculator.add_drafting(step, k)
        self.steps.append(step)
        return output

    def _update_requests(self, scheduled: Any) -> None:
        assert not scheduled.preempted_req_ids, "the simulated KV cache is too small"
        if self._speculator and scheduled.finished_req_ids:
            self._speculator.finish(scheduled.finished_req_ids)
        self._free_slots += map(self._slots.pop, sorted(scheduled.finished_req_ids))
        for request in scheduled.scheduled_new_reqs:
            self._slots[request.req_id] = slot = self._free_slots.pop()
            histories, start = self._histories, request.prompt_len
            response = self.responses.pop(request.req_id)
            end = start + len(response)
            histories.tokens[slot, :start] = request.prefill_token_ids
            histories.tokens[slot, start:end] = response
            histories.tokens[slot, end : end + RESPONSE_LEN_MAX] = _END_TOKEN
            histories.lens[slot], histories.prompt_lens[slot], histories.ends[slot] = (
                start,
                start,
                end,
            )
            self._computed[slot] = request.num_computed_tokens
            if self._speculator:
                self._speculator.add(slot, request)

    def _read_rows(self, scheduled: Any, request_ids: list[str]) -> Any:
        """Return as much of vLLM's `InputBatch` as a speculator reads."""
        slots = np.array([self._slots[one] for one in request_ids])
        drafts = scheduled.scheduled_spec_decode_tokens
        verified = np.array([len(drafts.get(one, ())) for one in request_ids], np.int32)
        prompt_lens, computed = self._histories.prompt_lens[slots], self._computed[slots]
        return SimpleNamespace(
            req_ids=request_ids,
            num_reqs=len(slots),
            idx_mapping_np=slots,
            num_tokens=scheduled.total_num_scheduled_tokens,
            num_scheduled_tokens=np.array(list(scheduled.num_scheduled_tokens.values()), np.int32),
            num_draft_tokens=int(verified.sum()),
            num_draft_tokens_per_req=verified,
            is_prefilling_np=computed < prompt_lens,
            prefill_len_np=prompt_lens,
            num_computed_prefill_tokens_np=computed,
        )


def serve(
    config: Any, runner: Runner, trace: Sequence[RecordedRequest], in_flight: int, tokens: int
) -> list[Step]:
    """Replace each request that ends, until their responses hold `tokens`, and return the steps.

    A trace that runs out starts over under another cache salt, so that nothing of it is remembered.
    """
    scheduler, hash_tokens = new_scheduler(config), get_hash_fn_by_name("sha256")
    init_none_hash(hash_tokens)
    hasher = get_request_block_hasher(_BLOCK_SIZE, hash_tokens)
    sampling = SamplingParams(temperature=0, max_tokens=4096, stop_token_ids=[_END_TOKEN])
    numbers, queued = itertools.count(), collections.deque[Any]()
    while True:
        for _ in range(in_flight - len(scheduler.requests)):
            if tokens <= 0:
                return runner.steps
            number = next(numbers)
            recorded, salt = trace[number % len(trace)], f"pass {number // len(trace)}"
            runner.responses[str(number)] = recorded.response[:RESPONSE_LEN_MAX]
            tokens -= len(runner.responses[str(number)])
            prompt = recorded.prompt[2 * RESPONSE_LEN_MAX - CONTEXT_LEN :].tolist()
            scheduler.add_request(
                Request(str(number), prompt, sampling, None, cache_salt=salt, block_hasher=hasher)
            )
        scheduled = scheduler.schedule()
        queued.append((scheduled, runner.execute(scheduled)))
        if len(queued) == config.max_concurrent_batches:  # The host runs a step ahead.
            scheduler.update_from_output(*queued.popleft())


def new_scheduler(config: Any) -> Any:
    layer = AttentionSpec(block_size=_BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.half)
    manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    groups = [KVCacheGroup({"layer": layer}, manager, _BLOCK_SIZE)]
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=KVCacheConfig(config.cache_config.num_gpu_blocks, [], groups),
        structured_output_manager=StructuredOutputManager(config),
        block_size=_BLOCK_SIZE,
    )
