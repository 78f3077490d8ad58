"""Rank 0's side of a `GroupProposer`."""

from collections.abc import Sequence
from typing import Any, Final

import torch

from ngramd.integration.broadcast import RowDrafts
from ngramd.integration.connection import Connection
from ngramd.integration.transfers import HOST, Download
from ngramd.shm import DraftOptions
from ngramd.shm.arguments import as_new_tokens

_SAMPLER_DTYPES: Final = (torch.int32, torch.int64)


class Leader:
    """Maps the group's handles, which every rank numbers alike, to the client's."""

    def __init__(self, connection: Connection, new_tokens_max: int, device: torch.device) -> None:
        self.connection = connection
        self._client = connection.client
        self._handles: dict[int, int] = {}  # A request that the client refused is not in here.
        self._open_error: Exception | None = None
        size_bytes = new_tokens_max * torch.int64.itemsize
        self._download = None if device == HOST else Download(size_bytes, device)

    def open(self, request: int, prompt_tokens: Any, options: DraftOptions | None) -> None:
        try:
            if isinstance(prompt_tokens, torch.Tensor):
                prompt_tokens = prompt_tokens.cpu()
            self._handles[request] = self._client.open(prompt_tokens, options)
        except Exception as error:
            self._open_error = self._open_error or error

    def finish(self, request: int) -> None:
        if request in self._handles:
            self._client.finish(self._handles.pop(request))

    def draft(self, requests: Sequence[int], new_tokens: Any, k: int) -> RowDrafts:
        if type(new_tokens) is not list and isinstance(new_tokens, torch.Tensor):
            new_tokens = self._read_tensor(new_tokens)
        try:
            handles = list(map(self._handles.__getitem__, requests))
        except KeyError:
            return self._draft_around_refused(requests, new_tokens, k)
        return None, self._client.propose(handles, new_tokens, k)

    def raise_open_error(self) -> None:
        error, self._open_error = self._open_error, None
        if error is not None:
            raise error

    def _read_tensor(self, tokens: torch.Tensor) -> Any:
        if tokens.dtype not in _SAMPLER_DTYPES:
            return tokens.detach().cpu()  # The client converts it, or says what is wrong.
        if self._download and tokens.nbytes <= self._download.size_bytes:
            return self._download.read(tokens)
        return tokens.cpu().numpy()

    def _draft_around_refused(self, requests: Sequence[int], new_tokens: Any, k: int) -> RowDrafts:
        tokens = as_new_tokens(new_tokens, len(requests))
        rows = [row for row, request in enumerate(requests) if request in self._handles]
        handles = [self._handles[requests[row]] for row in rows]
        return rows, self._client.propose(handles, [tokens[row] for row in rows], k)
