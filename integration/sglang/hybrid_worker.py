"""Subclass SGLang's EAGLE worker to merge our drafts with its head's. This has not run on a GPU."""

import contextlib
from typing import Any

import torch
from sglang.srt.layers.dp_attention import get_dp_tp_group
from sglang.srt.runtime_context import max_speculative_num_draft_tokens
from sglang.srt.sampling import sampling_params_pool
from sglang.srt.speculative import eagle_worker_common
from sglang.srt.speculative.eagle_worker_common import accept_draft_tree, build_eagle_verify_input
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2
from sglang.srt.utils.device import is_cuda

from ngramd.integration.sglang.engine import describe_engine
from ngramd.integration.sglang.flags import read_hybrid_options
from ngramd.integration.sglang.head_widths import HeadWidths
from ngramd.integration.sglang.hybrid_proposer import HybridProposer
from ngramd.integration.sglang.sampling import accept_sampled, has_seeded_row
from ngramd.integration.sglang.sizes import GRAPH_TOKENS_MAX
from ngramd.integration.sglang.widths import Widths, log_widths
from ngramd.shm.client.governor.verifier import Verifier, choose_widths


class HybridWorker(EAGLEWorkerV2):  # type: ignore[misc]
    speculative_num_draft_tokens: int

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._options, _ = read_hybrid_options()
        ceiling = max_speculative_num_draft_tokens() - 1  # SGLang reserves room for this.
        head_len = ceiling if self.adaptive_controller else self.speculative_num_steps
        self._head_len_max, *self._wider = choose_widths(ceiling, head_len)
        if self._wider:
            self._widths = Widths(self.target_worker.model_runner, [head_len, *self._wider])
            self._head_widths = HeadWidths(self.draft_worker)
        self._wide_step = contextlib.ExitStack()
        self._proposer: HybridProposer
        # SGLang has no hook for the names that are replaced here. A process has only one worker,
        # so they are never restored.
        self._run_head, self.draft_worker.draft = self.draft_worker.draft, self._draft
        eagle_worker_common.accept_draft_tree = self._accept
        sampling_params_pool._any_row_with_seed = has_seeded_row

    def init_cuda_graphs(self) -> None:
        super().init_cuda_graphs()
        verifier = self._build_widths() if self._wider else Verifier({self._head_len_max: 0})
        verifier = verifier._replace(
            is_ragged=False,
            has_scheduler=True,
            runs_ahead=True,
            mixes_prefills=False,
            loses_overlap=False,
        )
        slots, group = self.req_to_token_pool.req_to_token, get_dp_tp_group()
        self._proposer = HybridProposer(
            describe_engine(self.target_worker, verifier),
            self._options,
            len(slots),
            slots.device,
            group.cpu_group,
            group.broadcast,
        )

    def forward_batch_generation(self, batch: Any, *arguments: Any, **keywords: Any) -> Any:
        if batch.forward_mode.is_idle():
            return super().forward_batch_generation(batch, *arguments, **keywords)
        if batch.forward_mode.is_extend():
            self._proposer.note_prefill(batch.reqs, batch.extend_num_tokens, batch.chunked_req)
        with self._wide_step:
            result = super().forward_batch_generation(batch, *arguments, **keywords)
        tokens, counts = result.next_token_ids, result.accept_lens
        self._proposer.note_tokens(batch.reqs, batch.req_pool_indices, tokens, counts)
        return result

    def note_request_finished(self, *, rid: str, natural_stop: bool) -> None:
        self._proposer.note_finish(rid)

    def clear_cache_pool(self) -> None:
        """Handle a flush or a weight update. The corpus stays, since drafts are verified anyway."""
        self._proposer.drop_ended()

    def _build_widths(self) -> Verifier:
        self._widths.prepare(models=2)
        for width in reversed(self._wider):
            self._head_widths.build(width, self._widths.list_graph_batches(width))
        verifier = self._widths.describe()
        if any(verifier.widths.values()):  # A wide step then runs only in a graph.
            verifier = verifier._replace(tokens_max=min(verifier.tokens_max, GRAPH_TOKENS_MAX))
        log_widths(verifier)
        return verifier

    def _draft(self, batch: Any) -> Any:
        """Run the head beside the look-up, and return SGLang's input for the merged chains."""
        if batch.forward_mode.is_idle():
            return self._run_head(batch)
        head_len = self.speculative_num_steps
        self._proposer.look_up(batch.reqs, batch.req_pool_indices, batch.seq_lens, head_len)
        chains = self._run_head(batch)
        head_tokens = chains.draft_token.view(-1, head_len + 1)[:, 1:]
        tokens = self._proposer.merge(batch.reqs, head_tokens)
        if tokens.shape[1] > head_len:
            return self._widen(batch, tokens)
        head_tokens.copy_(tokens)  # A chain's mask and positions do not depend on its tokens.
        return chains

    def _widen(self, batch: Any, tokens: torch.Tensor) -> Any:
        """Give the rest of the step the width of `tokens`, and return its input."""
        size, width = tokens.shape
        step, own_nodes = self._wide_step, self.speculative_num_draft_tokens
        step.enter_context(self._widths.use(width))
        step.enter_context(self._head_widths.use(width))
        step.callback(setattr, self, "speculative_num_draft_tokens", own_nodes)
        self.speculative_num_draft_tokens = width + 1
        nodes = torch.arange(width, device=tokens.device).repeat(size, 1)
        return build_eagle_verify_input(
            batch,
            batch.spec_info,
            parent_list=nodes - 1,
            top_scores_index=nodes,
            draft_tokens=tokens,
            draft_probs=None,
            target_worker=self.target_worker,
            topk=1,
            num_steps=width,
            num_draft_tokens=width + 1,
            tree_mask_mode=self.draft_worker.tree_mask_mode,
            device=self.device,
        )

    def _accept(self, batch: Any, logits: Any, sampling_info: Any, **step: Any) -> Any:
        """Use SGLang's rule where it is exact, and what it samples cannot depend on the draft."""
        if (
            batch.forward_mode.is_idle()
            or sampling_info.facts.all_greedy
            or (is_cuda() and not sampling_info.facts.seeded)
        ):
            return accept_draft_tree(batch, logits, sampling_info, **step)
        layout = step["logits_output"].next_token_logits_layout
        if layout is not None and layout.kind == "vocab":
            logits = step["logits_output"].gather_vocab_shard()
        sampler = self.target_worker.model_runner.sampling_pipeline.sampler
        chains = step["verify_input"]
        return accept_sampled(sampler, logits, sampling_info, chains, batch.return_logprob)
