"""The shim for vLLM's V1 model runner: `method="custom_class"`."""

import operator
import threading
import weakref
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from ngramd.integration.shims.core import ShimCore
from ngramd.integration.shims.frames import check_runner, find_runner, find_scheduled_k
from ngramd.integration.shims.generations import METHOD, Generation, UnsupportedVllmError
from ngramd.integration.shims.options import parse_options
from ngramd.integration.shims.tracker import Step
from ngramd.integration.transfers import HOST

_PLACEHOLDER: Final = -2  # For a position that has an embedding and no token.
# These executors read the drafts of TP rank 0 alone.
_ONE_SCHEDULER_BACKENDS: Final = ("uni", "mp")
_get_prompt_len: Final = operator.attrgetter("num_prompt_tokens")


class VllmProposer:
    """vLLM builds this on every TP rank of the last pipeline stage."""

    def __init__(self, vllm_config: Any) -> None:
        speculative, parallel = vllm_config.speculative_config, vllm_config.parallel_config
        additional = vllm_config.additional_config
        given = additional.get(METHOD) if isinstance(additional, dict) else None
        options = parse_options(given, speculative.num_speculative_tokens, Generation.V1)
        _refuse_recurrent_state(vllm_config.model_config)
        self._runner = find_runner(vllm_config)  # Not its `input_batch`, which it may replace.
        self._has_dynamic_k = bool(
            getattr(speculative, "num_speculative_tokens_per_batch_size", None)
        )
        group = None
        if parallel.tensor_parallel_size > 1:
            from vllm.distributed import get_tp_group

            group = get_tp_group().cpu_group  # The drafts are wanted on the host.
        self._must_broadcast = (
            group is not None
            and parallel.distributed_executor_backend not in _ONE_SCHEDULER_BACKENDS
        )
        max_model_len = vllm_config.model_config.max_model_len
        self._core = ShimCore(vllm_config, options, group, HOST, max_model_len)
        # A request's key is the `id` of the runner's state for it: request ids can come again.
        self._prompt_lens: dict[int, int] = {}
        self._ended_keys: list[int] = []
        self._lock = threading.Lock()

    def load_model(self, *_arguments: Any, **_options: Any) -> None:
        """There is no model, but this is the first call after the runner is built."""
        check_runner(self._runner)

    def propose(
        self,
        sampled_token_ids: list[list[int]],
        num_tokens_no_spec: NDArray[np.int32],
        token_ids_cpu: NDArray[np.int32],
        slot_mappings: Any = None,
    ) -> list[list[int]]:
        def read_step() -> Step:
            return self._read_step(sampled_token_ids, num_tokens_no_spec, token_ids_cpu)

        with self._lock:
            if self._ended_keys:
                self._finish_ended()
            if self._must_broadcast:
                return self._core.draft_together(read_step, len(sampled_token_ids)).tolist()
            return self._core.draft_alone(read_step, len(sampled_token_ids))

    def _read_step(
        self, new_tokens: list[list[int]], lengths: NDArray[np.int32], tokens: NDArray[np.int32]
    ) -> Step:
        runner = self._runner
        states = list(map(runner.requests.__getitem__, runner.input_batch.req_ids))
        keys = list(map(id, states))

        def read_history(row: int, length: int) -> NDArray[np.int32]:
            return _hide_embeddings(states[row], tokens[row, :length])

        if list(map(self._prompt_lens.get, keys)) != list(map(_get_prompt_len, states)):
            for row, state in enumerate(states):
                if self._prompt_lens.get(id(state)) != state.num_prompt_tokens:
                    self._adopt(state, read_history(row, state.num_prompt_tokens))
        k = find_scheduled_k() if self._has_dynamic_k else self._core.k_max
        history_lens = lengths[: len(keys)].tolist()
        return Step(keys, history_lens, list(map(len, new_tokens)), new_tokens, k, read_history)

    def _adopt(self, state: Any, prompt: NDArray[np.int32]) -> None:
        """Take on a new request, or one that streamed input has given a new prompt."""
        key = id(state)
        if key not in self._prompt_lens:
            # The hook never says that a request is over, and an idle engine never calls it. But
            # the runner drops its state then, and keeps it through a preemption.
            weakref.finalize(state, self._note_end, key).atexit = False
        self._prompt_lens[key] = state.num_prompt_tokens
        self._core.open(key, prompt)

    def _note_end(self, key: int) -> None:
        """The garbage collector may call this from any thread, and inside `propose`."""
        self._ended_keys.append(key)
        if self._lock.acquire(blocking=False):
            try:
                self._finish_ended()
            finally:
                self._lock.release()

    def _finish_ended(self) -> None:
        while self._ended_keys:
            key = self._ended_keys.pop()
            del self._prompt_lens[key]
            self._core.finish(key)


def _hide_embeddings(state: Any, history: NDArray[np.int32]) -> NDArray[np.int32]:
    """Under a prompt of embeddings, the row still holds the tokens of its former request."""
    is_token = getattr(state, "prompt_is_token_ids", None)
    if state.prompt_token_ids is not None and is_token is None:
        return history
    history = history.copy()
    prompt = history[: state.num_prompt_tokens]
    prompt[slice(None) if is_token is None else np.logical_not(is_token)] = _PLACEHOLDER
    return history


def _refuse_recurrent_state(model_config: Any) -> None:
    """Padding the drafts would not do: the scheduler can still drop one for lack of budget."""
    if model_config.is_hybrid or model_config.is_attention_free:
        raise UnsupportedVllmError(
            "this model has recurrent layers, whose state the V1 model runner corrupts in a step "
            "with no draft (vLLM issue 39273), so ngramd will not draft for it. Upgrade to vLLM "
            "0.34 or later, or serve it without speculation."
        )
