"""Keep the daemon's histories equal to vLLM's, whatever vLLM does to its requests.

A prompt goes to the client's `open` and a response to its `propose`, each token once: that is how
the daemon knows what may enter the corpus.
"""

import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from ngramd.integration.broadcast import RowDrafts
from ngramd.shm import DaemonError, DraftOptions
from ngramd.shm.log import rate_limited_logger

if TYPE_CHECKING:
    from ngramd.shm import Client

logger = rate_limited_logger("vllm.ngramd")  # Under vLLM's, to share its handler and level.

_UNKNOWN_LEN: Final = sys.maxsize  # Longer than any history, so the request is started over.


class Step(NamedTuple):
    """A batch as vLLM has it. The first four have an item for each row."""

    keys: Sequence[Hashable]  # Which request the row holds.
    history_lens: list[int]  # With the new tokens.
    new_counts: list[int]  # 0 in an unfinished prefill, which gets no draft.
    new_tokens: Any  # Lists, or an array padded with -1.
    k: int
    read_history: Callable[[int, int], Any]  # (row, length): an array of the row's first tokens.


class RequestTracker:
    def __init__(self, client: "Client") -> None:
        self._client = client
        # A dict for each field lets a step go through its rows without a loop in Python. Only the
        # last has the requests that are past one of ngramd's limits.
        self._handles: dict[Hashable, int] = {}
        self._options: dict[Hashable, DraftOptions] = {}
        self._history_lens: dict[Hashable, int] = {}

    def is_open(self, key: Hashable) -> bool:
        return key in self._handles

    def open(self, key: Hashable, history: Any, options: DraftOptions) -> None:
        """Start a request, or start it over."""
        self.finish(key)
        try:
            self._handles[key] = self._client.open(history, options)
        except (ValueError, MemoryError) as error:
            logger.warning("ngramd will not draft for a request: %s", error)
        else:
            self._options[key] = options
        self._history_lens[key] = len(history)

    def finish(self, key: Hashable) -> None:
        self._history_lens.pop(key, None)
        if key in self._handles:
            del self._options[key]
            self._client.finish(self._handles.pop(key))

    def finish_all(self) -> None:
        for key in list(self._history_lens):
            self.finish(key)

    def draft(self, step: Step) -> RowDrafts:
        keys, history_lens, new_counts, new_tokens, k, _ = step
        try:
            old_lens = list(map(operator.sub, history_lens, new_counts))
            if old_lens != list(map(self._history_lens.get, keys)):
                self._catch_up(step, old_lens)
            self._history_lens.update(zip(keys, history_lens, strict=True))
            handles: list[Any] = list(map(self._handles.get, keys))
            if all(handles) and all(new_counts):
                return None, self._client.propose(handles, new_tokens, k)
            rows = [row for row, handle in enumerate(handles) if handle and new_counts[row]]
            tokens = [new_tokens[r] for r in rows] if type(new_tokens) is list else new_tokens[rows]
            return rows, self._client.propose([handles[row] for row in rows], tokens, k)
        except DaemonError:  # The client has taken the tokens, and sends them when it can.
            raise
        except Exception:
            self._history_lens.update(dict.fromkeys(keys, _UNKNOWN_LEN))
            raise

    def _catch_up(self, step: Step, old_lens: list[int]) -> None:
        """vLLM skips the proposer in some steps, and takes tokens back in others."""
        missed = {}
        for row, (key, old_len) in enumerate(zip(step.keys, old_lens, strict=True)):
            if key not in self._handles:
                continue
            if self._history_lens[key] > old_len:
                self.open(key, step.read_history(row, old_len), self._options[key])
            elif self._history_lens[key] < old_len:
                history = step.read_history(row, old_len)
                missed[self._handles[key]] = history[self._history_lens[key] :].tolist()
                self._history_lens[key] = old_len
        if missed:
            self._client.propose(list(missed), list(missed.values()), 0)
