"""Let a head follow steps that are wider than its own draft. This has not run on a GPU.

After each verification the head runs over the verified positions, to fill its KV cache. That pass,
the draft extend, needs an attention backend and CUDA graphs for each width, as the model does.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from sglang.srt.configs.model_execution import draft_model_scope
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from sglang.srt.speculative.spec_utils import draft_tp_context

from ngramd.integration.sglang.widths import Runners, capturing, settings_of


class HeadWidths:
    def __init__(self, head: Any) -> None:
        """`head` is SGLang's `EagleDraftWorker`. Build the model's `Widths` first."""
        self._head = head
        self._runners: dict[int, Runners] = {}
        # The head would otherwise allocate logits for its largest batch at the ceiling.
        count_logits = head.target_worker.model_runner.max_shared_logits_buffer_rows
        head.draft_runner.max_shared_logits_buffer_rows = count_logits

    def build(self, width: int, graph_batches: list[int]) -> None:
        """Add a width. Call this after the head has captured its own graphs."""
        head, own_graphs = self._head, self._head.cuda_graph_runner_for_draft_extend
        with settings_of(width), draft_tp_context(head.parallel_layout), draft_model_scope():
            factory = DraftBackendFactory(
                head.draft_runner, 1, width, head.seed_dsa_topk_from_draft_extend
            )
            self._runners[width] = Runners(factory.create_draft_extend_backend(), None)
            if own_graphs and graph_batches:
                with self.use(width), capturing(graph_batches):
                    graphs = type(own_graphs)(head)
                self._runners[width] = self._runners[width]._replace(graphs=graphs)

    @contextlib.contextmanager
    def use(self, width: int) -> Iterator[None]:
        """Make the draft extend take this width. The head must not draft meanwhile."""
        head, runner = self._head, self._head.draft_runner
        former = Runners(head.draft_extend_attn_backend, head.cuda_graph_runner_for_draft_extend)
        former_attention, former_nodes = runner.attn_backend, head.speculative_num_draft_tokens
        attention, graphs = self._runners[width]
        head.draft_extend_attn_backend, head.cuda_graph_runner_for_draft_extend = attention, graphs
        runner.attn_backend = attention or former_attention
        head.speculative_num_draft_tokens = width + 1
        try:
            yield
        finally:
            head.draft_extend_attn_backend, head.cuda_graph_runner_for_draft_extend = former
            runner.attn_backend, head.speculative_num_draft_tokens = former_attention, former_nodes
