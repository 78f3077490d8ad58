"""Rank 0's side of a `GroupProposer`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ngramd.integration.connection import Connection
from ngramd.shm import DraftOptions
from ngramd.shm.arguments import as_new_tokens


class Leader:
    """Maps the group's handles, which every rank numbers alike, to the client's."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._client = connection.client
        self._handles: dict[int, int] = {}  # A request that the client refused is not in here.
        self._open_error: Exception | None = None

    def open(self, request: int, prompt_tokens: Any, options: DraftOptions | None) -> None:
        try:
            self._handles[request] = self._client.open(prompt_tokens, options)
        except Exception as error:
            self._open_error = self._open_error or error

    def finish(self, request: int) -> None:
        if request in self._handles:
            self._client.finish(self._handles.pop(request))

    def draft(self, requests: Sequence[int], new_tokens: Any, k: int, out: NDArray[Any]) -> None:
        """Write the drafts into the first rows and columns of `out`."""
        try:
            handles = [self._handles[request] for request in requests]
        except KeyError:
            self._draft_around_refused(requests, new_tokens, k, out)
        else:
            out[: len(handles), :k] = self._client.propose(handles, new_tokens, k).tokens

    def raise_open_error(self) -> None:
        error, self._open_error = self._open_error, None
        if error is not None:
            raise error

    def _draft_around_refused(
        self, requests: Sequence[int], new_tokens: Any, k: int, out: NDArray[np.int32]
    ) -> None:
        tokens = as_new_tokens(new_tokens, len(requests))
        rows = [row for row, request in enumerate(requests) if request in self._handles]
        handles = [self._handles[requests[row]] for row in rows]
        out[rows, :k] = self._client.propose(handles, [tokens[row] for row in rows], k).tokens
