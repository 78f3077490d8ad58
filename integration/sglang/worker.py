"""Subclass SGLang's NGRAM worker to use ngramd instead of its trie. This has not run on a GPU."""

import contextlib
import dataclasses
from typing import Any, Final, NoReturn

from sglang.srt.managers import scheduler
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.sampling import sampling_params_pool
from sglang.srt.speculative import ngram_worker
from sglang.srt.speculative.eagle_worker_common import accept_draft_tree
from sglang.srt.speculative.spec_utils import move_accept_tokens_to_target_kvcache

from ngramd.integration.sglang.engine import describe_engine
from ngramd.integration.sglang.flags import read_options
from ngramd.integration.sglang.inputs import load_trees, pad_relay, read_pending
from ngramd.integration.sglang.proposer import SglangProposer, Trees
from ngramd.integration.sglang.sampling import accept_sampled, has_seeded_row
from ngramd.integration.sglang.settings import find_obstacle_to_widths
from ngramd.integration.sglang.widths import Widths, log_widths
from ngramd.shm.client.governor.verifier import Verifier, choose_widths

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
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        # SGLang has no hook for the names that are replaced here. A process has only one worker,
        # so they are never restored.
        ngram_worker.NgramCorpus = _NoTrie
        super().__init__(*arguments, **keywords)
        self._nodes_max: int = get_spec().speculative_num_draft_tokens
        options = read_options(can_verify_trees=self.topk > 1)
        if find_obstacle_to_widths(self.server_args):
            options = dataclasses.replace(options, is_governed=False)
        k = self._nodes_max - 1
        self._widths = Widths(self.model_runner, choose_widths(k)) if options.is_governed else None
        verifier = Verifier({k: 0}, is_ragged=False, mixes_prefills=False)
        self._proposer = SglangProposer(
            describe_engine(self.target_worker, verifier),
            options,
            get_parallel().tp_group.cpu_group,  # The drafts are wanted on the host.
        )
        if self._widths:
            scheduler.decide_needs_cpu_seq_lens = _need_lengths_on_host
        ngram_worker.accept_draft_tree = self._accept
        ngram_worker.move_accept_tokens_to_target_kvcache = _move_accepted
        sampling_params_pool._any_row_with_seed = has_seeded_row
        scheduler.SpeculativeAlgorithm = _NoAlgorithm
        self._run_model = self.target_worker.forward_batch_generation
        self.target_worker.forward_batch_generation = self._run_model_and_keep_outputs
        self._outputs: dict[str, Any] = {}
        self._trees: Trees

    def init_cuda_graphs(self) -> None:
        if self._widths:
            self._widths.prepare()
            verifier = self._widths.describe()
            self._proposer.govern(verifier)
            log_widths(verifier)

    def forward_batch_generation(self, batch: Any, *arguments: Any, **keywords: Any) -> Any:
        nodes = self._nodes_max
        runners: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if batch.forward_mode.is_decode():
            self._trees = self._draft(batch)
            nodes = self._trees.tokens.shape[1]
            if self._widths:
                runners = self._widths.use(nodes - 1)
        self.draft_token_num = self.speculative_num_draft_tokens = nodes
        with runners:
            result = super().forward_batch_generation(batch, *arguments, **keywords)
        pad_relay(result.next_draft_input, self._nodes_max)
        while self._outputs:
            setattr(result, *self._outputs.popitem())
        return result

    def insert_prompt_tails(self, batch: Any) -> None:
        is_prefilled_here = batch.forward_mode.is_extend()
        self._proposer.note_prefill(batch.reqs, batch.extend_num_tokens if is_prefilled_here else 0)

    def note_request_finished(self, *, rid: str, natural_stop: bool) -> None:
        self._proposer.note_finish(rid)

    def clear_cache_pool(self) -> None:
        """Handle a flush or a weight update. The corpus stays, since drafts are verified anyway."""
        self._proposer.drop_ended()

    def _draft(self, batch: Any) -> Trees:
        proposer, size = self._proposer, len(batch.reqs)
        are_waiting = [request.inflight_steps > 1 for request in batch.reqs]
        is_resting = proposer.is_resting(size)
        # Outside a graph, a backend that lacks the lengths makes room for whole contexts.
        if batch.seq_lens_cpu is None and not (is_resting and proposer.has_graph(size, 0)):
            batch.seq_lens_cpu = batch.seq_lens.cpu()
        if is_resting:
            is_ahead = batch.seq_lens_cpu is None and any(are_waiting)
            return proposer.rest(batch.reqs, are_waiting, is_ahead)
        return proposer.propose(batch.reqs, read_pending(batch, are_waiting))

    def _init_preallocated_tensors(self) -> None:
        """Do nothing, since each step makes tensors of its own size."""

    def _update_ngram_corpus(self, batch: Any) -> None:
        """Do nothing, since the daemon stores each step's tokens itself."""

    def _prepare_for_speculative_decoding(self, batch: Any) -> None:
        if batch.forward_mode.is_decode():
            # Grammars and custom logit processors read these, but never a root.
            self.staged_tree_parts = self._trees.masks, self._trees.tokens
            load_trees(batch, self._trees, self.target_worker.model_config.context_len)

    def _run_model_and_keep_outputs(self, *arguments: Any, **options: Any) -> Any:
        result = self._run_model(*arguments, **options)
        self._outputs = {name: getattr(result, name) for name in _DROPPED_OUTPUTS}
        return result

    def _accept(self, batch: Any, logits: Any, sampling_info: Any, **step: Any) -> Any:
        if sampling_info.facts.all_greedy:
            accept = accept_draft_tree(batch, logits, sampling_info, **step)
        else:
            sampler, trees = self.model_runner.sampling_pipeline.sampler, step["verify_input"]
            accept = accept_sampled(sampler, logits, sampling_info, trees, batch.return_logprob)
        output = step["logits_output"]
        if batch.return_hidden_states and output.hidden_states is not None:
            # The scheduler reads each request's first rows, as if they were the accepted branch.
            output.hidden_states = output.hidden_states[accept.accept_index.flatten()]
        return accept


def _need_lengths_on_host(backends: Any) -> bool:
    """Return whether the scheduler must wait for each step's lengths, as it does for `NGRAM`."""
    return any(backend.needs_cpu_seq_lens for backend in backends)


def _move_accepted(batch: Any, accepted_nodes: Any, *arguments: Any) -> None:
    if accepted_nodes.shape[1] > 1:  # A lone root is already in its KV slot.
        move_accept_tokens_to_target_kvcache(batch, accepted_nodes, *arguments)
