"""Put a stand-in draft head into the simulated V2 runner, alone or as a hybrid with ngramd."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.engine.devices import Device, Step, ngramd_wait_ms
from benchmarks.engine.scheduled import HOST_FUNCTION_MS, KERNELS_MS, Histories, Ngramd
from benchmarks.support.heads import Guesses, as_drafted
from ngramd.integration.vllm.heads import read_head_len
from ngramd.integration.vllm.hybrid_proposer import HybridProposer

_CONFIDENCES_MS: Final = 0.01  # For each of the head's tokens, vLLM's estimator runs two kernels.
_EAGLE_CONFIG: Final = {  # It fits SmolLM2-135M.
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 64,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 1,
    "vocab_size": 49_152,
}


def write_eagle_head(folder: Path, head_len: int) -> dict[str, Any]:
    """Write the config of an EAGLE head with no weights, and return its speculative config."""
    (folder / "config.json").write_text(json.dumps(_EAGLE_CONFIG))
    own = {"model": str(folder), "draft_load_config": {"load_format": "dummy"}}
    return {"method": "eagle", "num_speculative_tokens": head_len, **own}


class Head:
    """The head's guesses are in the order of the trace that is served."""

    def __init__(self, histories: Histories, guesses: Sequence[Guesses]) -> None:
        self._histories, self._guesses = histories, guesses
        self._tokens = np.zeros_like(histories.tokens)
        self._confidences = np.zeros(histories.tokens.shape, np.float32)

    def add(self, slot: int, request: Any) -> None:
        own = self._guesses[int(request.req_id) % len(self._guesses)]
        start, end = request.prompt_len, self._histories.ends[slot]
        self._tokens[slot, start:end] = own.token_ids[: end - start]
        self._confidences[slot, start:end] = own.confidences[: end - start]

    def finish(self, request_ids: set[str]) -> None:
        """Do nothing, since the next request overwrites the slot."""

    def add_drafting(self, step: Step, k: int) -> Step:
        return step._replace(head_len=k)

    def draft(self, rows: Any, length: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        slots = rows.idx_mapping_np
        ahead = slots[:, None], self._histories.lens[slots, None] + np.arange(length)
        truth = self._histories.tokens[ahead]
        return as_drafted(truth, self._tokens[ahead], self._confidences[ahead])

    def propose(self, rows: Any, step: Step, k: int, output: Any) -> NDArray[np.int64]:
        return self.draft(rows, k)[0]

    def close(self) -> None:
        """Do nothing, since the head holds only memory."""


class Hybrid(Ngramd):
    proposer_class = HybridProposer
    _proposer: HybridProposer

    def __init__(
        self, config: Any, histories: Histories, device: Device, seed: int, head: Head
    ) -> None:
        super().__init__(config, histories, device, seed)
        self._head, self._head_len = head, read_head_len(config.speculative_config)

    def add(self, slot: int, request: Any) -> None:
        self._head.add(slot, request)
        super().add(slot, request)

    def add_drafting(self, step: Step, k: int) -> Step:
        """The merge's kernels follow the head, and all else runs beside it."""
        step = step._replace(head_len=self._head_len, beside_ms=KERNELS_MS + HOST_FUNCTION_MS)
        if self._proposer._core.client._step.asked_k:
            step = step._replace(beside_ms=step.beside_ms + ngramd_wait_ms(step.batch))
        return step._replace(drafting_ms=KERNELS_MS + _CONFIDENCES_MS * self._head_len)

    def propose(self, rows: Any, step: Step, k: int, output: Any) -> NDArray[np.int64]:
        device, head_len = self._device, self._head_len
        step = step._replace(head_len=head_len)
        wait_ms = max(ngramd_wait_ms(step.batch) - device.head_ms(step), 1e-5)
        self._assume_times(device.step_ms(step), wait_ms)
        rows.idx_mapping = torch.from_numpy(rows.idx_mapping_np)
        tokens, confidences = map(torch.from_numpy, self._head.draft(rows, head_len))
        counts = torch.from_numpy(rows.counts)
        arguments = lambda: (tokens, confidences), head_len, rows, counts, None, k
        drafts = self._proposer.propose_beside(*arguments)
        self._proposer.attach_plan(output)
        return drafts.numpy() if rows.counts.any() else np.zeros((rows.num_reqs, k), np.int64)
