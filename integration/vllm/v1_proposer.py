"""Adapt ngramd to vLLM's V1 model runner, as `method="custom_class"`."""

import threading
import weakref
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from ngramd.integration.core.adapter import AdapterCore, Batch
from ngramd.integration.distributed.broadcast import DraftBroadcast, RowDrafts
from ngramd.integration.distributed.transfers import HOST
from ngramd.integration.vllm.engine import describe_engine, describe_sampling, logger
from ngramd.integration.vllm.frames import check_runner, find_runner, find_scheduled_k
from ngramd.integration.vllm.generations import METHOD, Generation
from ngramd.integration.vllm.options import parse_options
from ngramd.integration.vllm.refusals import check_v1_model, check_v1_stages
from ngramd.integration.vllm.salts import keep_salts
from ngramd.integration.vllm.v1_sampler import correct_sampler, cut_at_min_tokens
from ngramd.integration.vllm.v1_steps import describe_steps
from ngramd.shm.client.governor.verifier import Verifier

# These executors read the drafts of TP rank 0 alone.
_ONE_SCHEDULER_BACKENDS: Final = ("uni", "mp", "ray")
_PLACEHOLDER: Final = -2  # It marks a position that has an embedding and no token.
_BORROWED_LEN_MIN: Final = 16_384


class VllmProposer:
    """Propose drafts for the V1 runner. vLLM builds one on every TP rank."""

    def __init__(self, vllm_config: Any) -> None:
        speculative, parallel = vllm_config.speculative_config, vllm_config.parallel_config
        additional = vllm_config.additional_config
        given = additional.get(METHOD) if isinstance(additional, dict) else None
        options = parse_options(given, speculative.num_speculative_tokens, Generation.V1)
        check_v1_model(vllm_config.model_config)
        check_v1_stages(parallel)  # Again, since VLLM_PLUGINS may have left the plug-in out.
        self._runner = find_runner(vllm_config)
        # vLLM 0.22 does not have this field.
        k_schedule = getattr(speculative, "num_speculative_tokens_per_batch_size", None)
        self._has_dynamic_k = bool(k_schedule)
        group = None
        if parallel.tensor_parallel_size > 1:
            from vllm.distributed import get_tp_group

            group = get_tp_group().cpu_group  # The drafts are wanted on the host.
        self._must_broadcast = (
            group is not None
            and parallel.distributed_executor_backend not in _ONE_SCHEDULER_BACKENDS
        )
        max_model_len = vllm_config.model_config.max_model_len
        batch_max = vllm_config.scheduler_config.max_num_seqs
        self._k_max: int = speculative.num_speculative_tokens
        self._broadcast = DraftBroadcast(group, batch_max, self._k_max, HOST)
        engine = describe_engine(vllm_config, max_model_len, Verifier())
        self._core = AdapterCore(engine, options, self._broadcast)
        self._rows = RowReader(self._runner, self._core)
        self._is_governed = options.is_governed

    def load_model(self, *_arguments: Any, **_options: Any) -> None:
        """Hook into the runner. There is no model, but this is the first call once it is built."""
        check_runner(self._runner)
        keep_salts(self._runner)
        correct_sampler(self._runner)
        if self._core.is_attached and self._is_governed:
            describe_steps(self._runner, self._core, self._k_max)

    def propose(
        self,
        sampled_token_ids: list[list[int]],
        num_tokens_no_spec: NDArray[np.int32],
        token_ids_cpu: NDArray[np.int32],
        slot_mappings: Any = None,
    ) -> list[list[int]]:
        reader, core, row_drafts, k = self._rows, self._core, None, self._k_max
        try:  # Not the core's `guard`, which would cost every step several calls.
            k = find_scheduled_k() if self._has_dynamic_k else k
            if core.is_attached:
                with reader.lock:
                    batch = reader.read_batch(
                        sampled_token_ids, num_tokens_no_spec, token_ids_cpu, k
                    )
                    row_drafts = core.draft(batch)
        except Exception:
            logger.exception("ngramd has no drafts for this step")
        if self._must_broadcast and k and any(sampled_token_ids):
            drafts = self._broadcast_drafts(row_drafts, len(sampled_token_ids))
        else:
            drafts = _list_by_row(row_drafts, len(sampled_token_ids))
        cut_at_min_tokens(self._runner.input_batch, drafts)
        return drafts

    def _broadcast_drafts(self, row_drafts: "RowDrafts | None", batch: int) -> list[list[int]]:
        """Broadcast the drafts. Only the collective may raise, since ranks would then disagree."""
        try:
            self._broadcast.load(row_drafts)
        except Exception:
            logger.exception("ngramd could not hand over this step's drafts")
        self._broadcast.send()
        return self._broadcast.drafts(batch, self._k_max).tolist()


def _list_by_row(row_drafts: "RowDrafts | None", batch: int) -> list[list[int]]:
    by_row = {}
    if row_drafts:
        rows, drafts = row_drafts
        if rows is None:
            return drafts.tolist()
        by_row = dict(zip(rows, drafts.tolist(), strict=True))
    return [by_row.get(row, []) for row in range(batch)]


def _is_all_tokens(state: Any) -> bool:
    return state.prompt_token_ids is not None and state.prompt_is_token_ids is None


class RowReader:
    """Track the runner's requests from row to row, from their first step to their end.

    A request's key is the `id` of the runner's state for it, since request ids can be reused.
    """

    def __init__(self, runner: Any, core: AdapterCore) -> None:
        self.lock = threading.Lock()  # Hold it while using the core: requests end at any time.
        self._runner = runner  # Its `input_batch` is not kept, since it may replace that.
        self._core = core
        self._prompt_lens: dict[int, int] = {}
        self._ended: list[tuple[int, list[int]]] = []  # Keys, with their responses.
        # These describe the last batch.
        self._metadata: object = None
        self._request_ids: list[str] = []
        self._keys: list[int] = []
        self._tokens: NDArray[np.int32]

    def read_batch(
        self,
        new_tokens: list[list[int]],
        lengths: NDArray[np.int32],
        tokens: NDArray[np.int32],
        k: int,
    ) -> Batch:
        self._tokens = tokens
        if self._ended:
            self._finish_ended()
        batch = self._runner.input_batch
        # vLLM rebuilds its metadata whenever a request is added, moved or given a new prompt.
        metadata = batch.sampling_metadata
        if metadata is not self._metadata or batch.req_ids != self._request_ids:
            self._keys = self._find_keys(batch.req_ids)
            self._metadata, self._request_ids = metadata, list(batch.req_ids)
        return Batch(
            self._keys,
            lengths[: len(new_tokens)].tolist(),
            list(map(len, new_tokens)),
            new_tokens,
            k,
            self._read_history,
        )

    def _find_keys(self, request_ids: list[str]) -> list[int]:
        requests, prompt_lens, keys = self._runner.requests, self._prompt_lens, []
        for row, request_id in enumerate(request_ids):
            state = requests[request_id]
            keys.append(key := id(state))
            if prompt_lens.get(key) != state.num_prompt_tokens:
                self._open(row, state)
        return keys

    def _open(self, row: int, state: Any) -> None:
        """Open a new request, or one that streamed input has given a new prompt."""
        key = id(state)
        if key not in self._prompt_lens:
            # The hook never says that a request is over, and an idle engine never calls it. But
            # the runner drops its state then, and keeps it through a preemption.
            weakref.finalize(state, self._note_end, key, state.output_token_ids).atexit = False
        self._prompt_lens[key] = state.num_prompt_tokens
        # A row is far quicker to read than a list, but rows move, so only a list can be borrowed.
        is_long = state.num_prompt_tokens == len(state.prompt_token_ids or ()) > _BORROWED_LEN_MIN
        if is_long and _is_all_tokens(state) and self._core.takes_chunks:
            prompt, borrow = state.prompt_token_ids, True
        else:
            prompt, borrow = self._read_history(row, state.num_prompt_tokens), False
        sampling = describe_sampling(state)
        self._core.open(key, prompt, state.num_prompt_tokens, sampling, borrow)

    def _read_history(self, row: int, length: int) -> NDArray[np.int32]:
        """Return a row's history, masking the stale tokens that lie under prompt embeddings."""
        state = self._runner.requests[self._runner.input_batch.req_ids[row]]
        history = self._tokens[row, :length]
        if _is_all_tokens(state):
            return history
        is_token = state.prompt_is_token_ids
        history = history.copy()
        prompt = history[: state.num_prompt_tokens]
        prompt[slice(None) if is_token is None else np.logical_not(is_token)] = _PLACEHOLDER
        return history

    def _note_end(self, key: int, response: list[int]) -> None:
        """End a request. The garbage collector may call this from any thread, even in a step."""
        self._ended.append((key, response))
        if self.lock.acquire(blocking=False):
            try:
                self._finish_ended()
            finally:
                self.lock.release()

    def _finish_ended(self) -> None:
        self._metadata = None
        while self._ended:
            key, response = self._ended.pop()
            # vLLM calls no proposer while any request of the batch is near `max_model_len`.
            self._core.complete(key, self._prompt_lens.pop(key), response)
            self._core.finish(key)
