"""Give vLLM's `suffix` the interface of a client. `tests/peer` compares it with vLLM's drafts."""

import itertools
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.cli.tune.vllm_suffix.corpus import Corpus
from ngramd.cli.tune.vllm_suffix.history import History, Int32Array
from ngramd.shm import DraftOptions
from ngramd.shm.limits import PADDING

DEFAULT_CORPUS_TOKENS: Final = 1 << 20  # vLLM's `suffix_decoding_corpus_tokens`.


class FilledDrafts(NamedTuple):
    """A step's drafts. Each row is either full or all padding."""

    tokens: Int32Array

    @property
    def confidences(self) -> NDArray[np.float32]:
        """These are zero. vLLM learns some for adaptive verification, which is not modelled."""
        return np.zeros(self.tokens.shape, np.float32)

    def tolist(self) -> list[list[int]]:
        return [[] if row[:1] == [PADDING] else row for row in self.tokens.tolist()]


class VllmSuffixProposer:
    """One engine, whose requests all share its corpus. With `corpus_tokens` of 0 it has none."""

    def __init__(self, corpus_tokens: int = DEFAULT_CORPUS_TOKENS) -> None:
        self._corpus = Corpus(corpus_tokens) if corpus_tokens else None
        self._handles = itertools.count()
        self._histories: dict[int, History] = {}

    def open(self, prompt_tokens: Any, options: DraftOptions | None = None) -> int:
        """Open a request. vLLM has no options for one request, so `options` is ignored."""
        request = next(self._handles)
        self._histories[request] = History(np.asarray(prompt_tokens, np.int32))
        return request

    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> FilledDrafts:
        """Draft for each request. Like vLLM, pad with the last token, which may be accepted."""
        drafts = np.empty((len(requests), k), np.int32)
        for row, (request, tokens) in enumerate(zip(requests, new_tokens, strict=True)):
            history, draft = self._histories[request], drafts[row]
            history.extend(tokens)
            draft.fill(tokens[-1] if len(tokens) else PADDING)
            if k and len(tokens):
                match_len = history.draft(draft)
                if self._corpus:
                    self._corpus.improve(draft, history.tokens, match_len)
        return FilledDrafts(drafts)

    def finish(self, request: int) -> None:
        history = self._histories.pop(request)
        if self._corpus:
            self._corpus.add(history.tokens, history.prompt_len)
