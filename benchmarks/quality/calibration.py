"""Check the `suffix` drafter's confidences against what was accepted."""

from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from ngramd.shm import Client, Drafts

_BINS: Final = 10


class CalibratedClient:
    """Notes each drafted token whose predecessors were right. A confidence speaks of those."""

    def __init__(self, client: Client) -> None:
        self.open, self.finish = client.open, client.finish
        self._client = client
        self._last_drafts: dict[int, tuple[list[int], list[float]]] = {}
        self._confidences: list[float] = []
        self._were_right: list[bool] = []

    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> Drafts:
        for request, tokens in zip(requests, new_tokens, strict=True):
            draft, confidences = self._last_drafts.pop(request, ([], []))
            # The new tokens end with the first that differs from the draft.
            self._were_right += [a == b for a, b in zip(draft, tokens, strict=False)]
            self._confidences += confidences[: min(len(draft), len(tokens))]
        drafts = self._client.propose(requests, new_tokens, k)
        rows = zip(drafts.tolist(), drafts.confidences.tolist(), strict=True)
        self._last_drafts.update(zip(requests, rows, strict=True))
        return drafts

    def error(self) -> float:
        """The mean gap between confidence and the share that was right, in ten bins."""
        confidences = np.array(self._confidences)
        bins = np.minimum(confidences * _BINS, _BINS - 1).astype(int)
        gaps = np.bincount(bins, confidences - self._were_right)
        return float(np.abs(gaps).sum() / len(confidences))

    def optimism(self) -> float:
        """The tokens that were expected to be right, over those that were."""
        return sum(self._confidences) / sum(self._were_right)
