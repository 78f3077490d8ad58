"""Subclass SGLang's NGRAM worker to use ngramd instead of its trie. This has not run on a GPU."""

import os
from typing import Any, Final, NoReturn

import numpy as np
from numpy.typing import NDArray
from sglang.srt.managers import scheduler
from sglang.srt.runtime_context import get_parallel, get_schedule, get_serving
from sglang.srt.sampling import sampling_params_pool
from sglang.srt.speculative import ngram_worker
from sglang.srt.speculative.eagle_worker_common import accept_draft_tree

from ngramd.integration.core.engine import Engine, Model
from ngramd.integration.sglang.flags import RUNNING_REQUESTS_MAX, read_options
from ngramd.integration.sglang.proposer import SglangProposer
from ngramd.integration.sglang.sampling import accept_sampled, has_seeded_row
from ngramd.shm.client.governor.verifier import Verifier
from ngramd.shm.log import logger

_FRONTEND_PROCESSES: Final = 2  # The tokenizer and the detokenizer.
# SGLang's NGRAM worker does not copy these fields from the model's result to its own.
_DROPPED_OUTPUTS: Final = (
    "routed_experts_output",
    "kv_weight_version_record",
    "expert_distribution_metrics",
    "forward_auxiliary_output",
)


class _NoTrie:
    """Stand in for the `NgramCorpus` that SGLang's worker builds, which is compiled C++."""

    def __init__(self, **_settings: Any) -> None:
        pass

    def erase_match_state(self, _request_ids: list[str]) -> None:
        pass

    def list_external_corpora(self) -> dict[str, int]:
        return {}

    def load_external_corpus_named(self, *_arguments: Any) -> NoReturn:
        raise ValueError("ngramd keeps this engine's corpus: see `ngramd corpus --help`")

    remove_external_corpus = load_external_corpus_named


class _NoAlgorithm:
    """Stand in for the scheduler's `SpeculativeAlgorithm`, so that it accepts `min_p`.

    It rejects `min_p` if its algorithm is of that class, which it otherwise uses only at start-up.
    """


class NgramdWorker(ngram_worker.NGRAMWorker):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        # SGLang has no hook for the four names that are replaced here. A process has only one
        # worker, so they are never restored.
        ngram_worker.NgramCorpus = _NoTrie
        super().__init__(*arguments, **options)
        self._proposer = SglangProposer(
            _describe_engine(self.target_worker),
            read_options(can_verify_trees=self.topk > 1),
            get_parallel().tp_group.cpu_group,  # The drafts are wanted on the host.
            self.draft_token_num,
        )
        ngram_worker.accept_draft_tree = self._accept
        sampling_params_pool._any_row_with_seed = has_seeded_row
        scheduler.SpeculativeAlgorithm = _NoAlgorithm
        self._run_model = self.target_worker.forward_batch_generation
        self.target_worker.forward_batch_generation = self._run_model_and_keep_outputs
        self._outputs: dict[str, Any] = {}

    def forward_batch_generation(self, *arguments: Any, **options: Any) -> Any:
        result = super().forward_batch_generation(*arguments, **options)
        while self._outputs:
            setattr(result, *self._outputs.popitem())
        return result

    def insert_prompt_tails(self, batch: Any) -> None:
        self._proposer.note_prefill(batch.reqs)

    def note_request_finished(self, *, rid: str, natural_stop: bool) -> None:
        self._proposer.note_finish(rid)

    def clear_cache_pool(self) -> None:
        """Handle a flush or a weight update. The corpus stays, since drafts are verified anyway."""
        self._proposer.drop_ended()

    def _prepare_draft_tokens(self, batch: Any) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        return self._proposer.propose(batch.reqs, _read_pending(batch, self.draft_token_num))

    def _update_ngram_corpus(self, batch: Any) -> None:
        """Do nothing, since the daemon stores each step's tokens itself."""

    def _prepare_for_speculative_decoding(self, batch: Any) -> None:
        super()._prepare_for_speculative_decoding(batch)
        if batch.forward_mode.is_target_verify():
            # Every node is verified, even past the context's end, where a model may have no
            # position embedding. The request ends before whatever such a node yields.
            batch.spec_info.positions.clamp_(max=self.target_worker.model_config.context_len - 1)

    def _run_model_and_keep_outputs(self, *arguments: Any, **options: Any) -> Any:
        result = self._run_model(*arguments, **options)
        self._outputs = {name: getattr(result, name) for name in _DROPPED_OUTPUTS}
        return result

    def _accept(self, batch: Any, logits: Any, sampling_info: Any, **step: Any) -> Any:
        if sampling_info.facts.all_greedy:
            accept = accept_draft_tree(batch, logits, sampling_info, **step)
        else:
            sampler = self.model_runner.sampling_pipeline.sampler
            accept = accept_sampled(sampler, logits, sampling_info, step["verify_input"])
        output = step["logits_output"]
        if batch.return_hidden_states and output.hidden_states is not None:
            # The scheduler reads each request's first rows, as if they were the accepted branch.
            output.hidden_states = output.hidden_states[accept.accept_index.flatten()]
        return accept


def _read_pending(batch: Any, nodes: int) -> list[list[int]]:
    """Return each request's accepted tokens that, under overlap, are still only on the device."""
    are_waiting = [request.inflight_steps > 1 for request in batch.reqs]
    if not any(are_waiting):
        return [[]] * len(are_waiting)
    rows = batch.spec_info.accept_tokens.reshape(-1, nodes).tolist()
    counts = batch.spec_info.accept_lens.tolist()
    return [
        row[:count] if is_waiting else []
        for row, count, is_waiting in zip(rows, counts, are_waiting, strict=True)
    ]


def _describe_engine(target: Any) -> Engine:
    config, parallel, serving = target.model_config, get_parallel(), get_serving()
    model = Model(
        config.vocab_size,
        config.context_len,
        config.hf_config,
        serving.tokenizer_path,
        lambda: target.tokenizer,
    )
    replicas, schedule = parallel.dp_size, get_schedule()
    batch_max = schedule.max_running_requests or schedule.max_running_requests_cap
    return Engine(
        logger,
        model,
        Verifier(mixes_prefills=False),
        max_model_len=config.context_len,
        batch_max=(batch_max or RUNNING_REQUESTS_MAX) * replicas,
        cpus=replicas * max(parallel.tp_size // parallel.nnodes, 1) + _FRONTEND_PROCESSES,
        server=f"sglang {os.getppid()} {serving.port}" if replicas > 1 else None,
        name=str(serving.served_model_name or "sglang"),
    )
