"""Draft beside a draft head in vLLM's V2 runner. This imports no vLLM, and has not run on a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from ngramd.integration.core.async_steps import AsyncStepRing
from ngramd.integration.core.merging import HybridStepRing
from ngramd.integration.vllm.engine import logger
from ngramd.integration.vllm.heads import read_head_len
from ngramd.integration.vllm.v2_proposer import V2Proposer, samples_any


class HybridProposer(V2Proposer):
    def propose_beside(
        self,
        run_head: Callable[[], tuple[torch.Tensor, torch.Tensor | None]],
        head_len: int,
        input_batch: Any,
        num_sampled: torch.Tensor,
        dp_sync_state: Any,
        k: int,
    ) -> torch.Tensor:
        """Return the merged drafts. `run_head` queues the head, and gives tokens and confidences.

        Rank 0 alone merges, and then broadcasts, so the ranks cannot differ by a rounding.
        """
        batch, samples = input_batch.num_reqs, samples_any(input_batch)
        steps = self._async_steps if self._core.is_attached else None
        if isinstance(steps, HybridStepRing):
            with (
                self._core.guard("ngramd has no drafts for this step"),
                steps.beside_head(head_len),
            ):
                self._queue_step(steps, input_batch, num_sampled, dp_sync_state, k, samples)
        head_tokens, confidences = run_head()
        is_merged = False
        if isinstance(steps, HybridStepRing):
            with self._core.guard("ngramd could not merge its drafts"):
                is_merged = steps.merge(head_tokens, confidences)
        if not (k and samples):
            return head_tokens
        if self._broadcast.is_leader and not is_merged:
            self._broadcast.clear(batch)
            self._broadcast.tokens(batch)[:, :head_len] = head_tokens[:, :head_len]
        self._broadcast.send(batch)
        return self._broadcast.tokens(batch)

    def _new_ring(self, device: torch.device, depth: int) -> AsyncStepRing:
        head_len = read_head_len(self._vllm_config.speculative_config)
        return HybridStepRing(self._core.client, self._broadcast, device, depth, logger, head_len)
