"""Correct the ways in which V1's rejection sampler departs from plain decoding.

Each is a fault of vLLM 0.22 to 0.33 under any speculation. V2 has none of them.
"""

import dataclasses
import inspect
from typing import Any

import torch


def correct_sampler(runner: Any) -> None:
    """Patch the runner's sampler. Call this on every rank, once the runner is built."""
    if sampler := getattr(runner, "rejection_sampler", None):
        _honor_logprob_token_ids(sampler)
        if runner.device.type == "cpu":
            correct_cpu_kernels()


def cut_at_min_tokens(input_batch: Any, drafts: list[list[int]]) -> None:
    """End each draft before its request reaches `min_tokens`.

    For the token after a draft, vLLM bans stop tokens by the response's length before the draft.
    """
    for processor in input_batch.logitsprocs.non_argmax_invariant:
        for row, (min_tokens, response, *_) in getattr(processor, "min_toks", {}).items():
            if len(response) < min_tokens:
                del drafts[row][min_tokens - len(response) - 1 :]


def correct_cpu_kernels() -> None:
    """Replace the CPU backend's faulty stand-ins for the sampler's Triton kernels."""
    from vllm.utils import cpu_triton_utils
    from vllm.v1.sample import rejection_sampler

    # vLLM's version fills a temporary copy, so temperature, top-k and top-p stay uninitialized.
    rejection_sampler.expand_batch_to_tokens = _repeat_for_draft_tokens
    # In 0.23 and 0.24 this kernel lacks a keyword that it is called with, which ends the engine.
    # 0.33 does not have the kernel.
    kernel: Any = getattr(cpu_triton_utils, "sample_recovered_tokens_kernel", None)
    if kernel and "USE_FP64_GUMBEL" not in inspect.signature(recover := kernel.func).parameters:

        def recover_in_float32(
            *arguments: Any,
            USE_FP64_GUMBEL: bool = False,  # noqa: N803
            **options: Any,
        ) -> None:
            *before, noise, vocab_size = arguments[:7]
            recover(*before, noise.float(), vocab_size, *arguments[7:], **options)

        kernel.func = recover_in_float32


def _repeat_for_draft_tokens(
    values: torch.Tensor,
    draft_ends: torch.Tensor,
    token_count: int,
    replace_from: int = 0,
    replace_to: int = 0,
) -> torch.Tensor:
    """Repeat each request's value once for each of its draft tokens."""
    draft_lens = torch.diff(draft_ends, prepend=draft_ends.new_zeros(1))
    values = values.masked_fill(values == replace_from, replace_to)
    return values.repeat_interleave(draft_lens, output_size=token_count)


def _honor_logprob_token_ids(rejection_sampler: Any) -> None:
    """Give a request the logprobs that it names, which vLLM drops or crashes on after a draft."""
    forward, sampler = rejection_sampler.forward, rejection_sampler.sampler

    def forward_with_ids(drafts: Any, draft_probs: Any, logits: Any, sampling: Any) -> Any:
        if not sampling.logprob_token_ids:
            return forward(drafts, draft_probs, logits, sampling)
        width = drafts.max_spec_len + 1  # Each request has this many rows of logprobs.
        ids_by_row = {
            request * width + position: ids
            for request, ids in sampling.logprob_token_ids.items()
            for position in range(width)
        }
        sampler.gather_logprobs = lambda logprobs, _count, tokens: (
            sampler.gather_specific_token_logprobs(logprobs, ids_by_row, tokens)
        )
        try:
            sampling = dataclasses.replace(sampling, logprob_token_ids=None, max_num_logprobs=0)
            return forward(drafts, draft_probs, logits, sampling)
        finally:
            del sampler.gather_logprobs

    rejection_sampler.forward = forward_with_ids
