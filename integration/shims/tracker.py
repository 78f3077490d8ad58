"""Keep the daemon's histories equal to vLLM's, whatever vLLM does to its requests."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ngramd.shm import DraftOptions
from ngramd.shm.log import rate_limited_logger

if TYPE_CHECKING:
    from ngramd.shm import Client, Drafts

logger = rate_limited_logger("vllm.ngramd")  # Under vLLM's, to share its handler and level.


class Step(NamedTuple):
    """A batch as vLLM has it. The first three have an item for each row."""

    keys: Sequence[Hashable]  # Which request the row holds.
    history_lens: list[int]  # With the new tokens.
    new_tokens: list[list[int]]  # Empty in an unfinished prefill, which gets no draft.
    k: int
    read_history: Callable[[int, int], Any]  # (row, length): the row's first tokens.


class _Tracked:
    __slots__ = ("handle", "history_len")

    def __init__(self, handle: int | None, history_len: int) -> None:
        self.handle = handle  # None if the request is past one of ngramd's limits.
        self.history_len = history_len


class RequestTracker:
    def __init__(self, client: "Client", options: DraftOptions) -> None:
        self._client = client
        self._options = options
        self._requests: dict[Hashable, _Tracked] = {}

    def open(self, key: Hashable, history: Any) -> _Tracked:
        """Start a request, or start it over."""
        self.finish(key)
        try:
            handle = self._client.open(history, self._options)
        except (ValueError, MemoryError) as error:
            logger.warning("ngramd will not draft for a request: %s", error)
            handle = None
        self._requests[key] = tracked = _Tracked(handle, len(history))
        return tracked

    def finish(self, key: Hashable) -> None:
        tracked = self._requests.pop(key, None)
        if tracked is not None and tracked.handle is not None:
            self._client.finish(tracked.handle)

    def finish_all(self) -> None:
        for key in list(self._requests):
            self.finish(key)

    def draft(self, step: Step) -> tuple[list[int], "Drafts"]:
        """Return the rows that were drafted for, and their drafts."""
        rows, handles, tokens = [], [], []
        columns = zip(step.keys, step.history_lens, step.new_tokens, strict=True)
        for row, (key, history_len, new_tokens) in enumerate(columns):
            tracked = self._requests.get(key)
            old_len = history_len - len(new_tokens)
            # vLLM skips the proposer in some steps, and takes tokens back in others.
            if tracked is None or tracked.history_len != old_len:
                tracked = self.open(key, step.read_history(row, old_len))
            tracked.history_len = history_len
            if new_tokens and tracked.handle is not None:
                rows.append(row)
                handles.append(tracked.handle)
                tokens.append(new_tokens)
        return rows, self._client.propose(handles, tokens, step.k)
