"""Arctic Inference's suffix decoding, behind the interface that `replay` drives."""

import itertools
import time
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from arctic_inference.suffix_decoding import SuffixDecodingCache
from numpy.typing import NDArray

_CACHED_REQUESTS: Final = 10_000


class ArcticSettings(NamedTuple):
    max_tree_depth: int
    max_spec_factor: float
    min_token_prob: float


DEFAULTS: Final = ArcticSettings(24, 1, 0.1)
TUNED: Final = ArcticSettings(64, 8, 0)


class Rows(list[list[int]]):
    def tolist(self) -> list[list[int]]:
        return self


class ArcticProposer:
    """`steps` has each step's batch and the ns in Arctic's own calls, made as vLLM makes them."""

    def __init__(self, settings: ArcticSettings) -> None:
        self._settings = settings
        self._cache = SuffixDecodingCache(settings.max_tree_depth, _CACHED_REQUESTS)
        self._handles = itertools.count()
        self._tails: dict[int, NDArray[np.int32]] = {}
        self.steps: list[tuple[int, int]] = []

    def open(self, prompt_tokens: Any, options: object = None) -> int:
        handle = next(self._handles)
        self._cache.start_request(handle, prompt_tokens)
        self._tails[handle] = prompt_tokens
        return handle

    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> Rows:
        cache, tails, drafts = self._cache, self._tails, Rows()
        depth, factor, probability = self._settings
        for handle, tokens in zip(requests, new_tokens, strict=True):
            tails[handle] = np.concatenate([tails[handle], tokens], dtype=np.int32)[-depth:]
        began_ns = time.perf_counter_ns()
        for handle, tokens in zip(requests, new_tokens, strict=True):
            cache.add_active_response(handle, tokens)
            if k:
                drafts.append(
                    cache.speculate(handle, tails[handle], k, factor, 0, probability).token_ids
                )
        if k:
            self.steps.append((len(requests), time.perf_counter_ns() - began_ns))
        return drafts

    def finish(self, request: int) -> None:
        self._cache.stop_request(request)
        del self._tails[request]
