"""Bring a step's sampled tokens from the V2 runner's tensors to the host, in one copy.

This has not run on a GPU.
"""

import functools
from typing import Any, Final, NamedTuple

import numpy as np
import torch

from ngramd.integration.tracker import Batch
from ngramd.integration.transfers import CACHED_VIEWS_MAX, Download, new_buffer
from ngramd.shm.limits import PADDING

_HEADER_FIELDS: Final = 2  # `history_lens` and `new_counts`.


class _Views(NamedTuple):
    """The buffers, cut to one batch size."""

    packed: torch.Tensor  # The next three, end to end.
    history_lens: torch.Tensor
    new_counts: torch.Tensor
    new_tokens: torch.Tensor
    starts: torch.Tensor  # Of each row's new tokens, in the flattened histories.
    starts_column: torch.Tensor
    positions: torch.Tensor


class RowReader:
    def __init__(self, req_states: Any, batch_max: int, k_max: int, device: torch.device) -> None:
        self._states = req_states
        width = k_max + 1  # A whole draft, and the model's own token.
        self._columns = np.arange(width, dtype=np.int32)
        self._device_columns = torch.arange(width, device=device)
        self._packed = new_buffer((batch_max * (_HEADER_FIELDS + width),), torch.int32, device)
        self._starts = new_buffer((batch_max,), torch.int64, device)
        self._positions = new_buffer((batch_max, width), torch.int64, device)
        self._download = Download(self._packed.nbytes, device)
        self._views = functools.lru_cache(CACHED_VIEWS_MAX)(self._cut_views)

    def read_batch(self, input_batch: Any, num_sampled: torch.Tensor, k: int) -> Batch:
        batch = input_batch.num_reqs
        packed = self._download.read(self._pack(input_batch.idx_mapping, num_sampled, batch))
        new_counts = packed[batch : _HEADER_FIELDS * batch]
        new_tokens = packed[_HEADER_FIELDS * batch :].reshape(batch, len(self._columns))
        np.putmask(new_tokens, self._columns >= new_counts[:, None], PADDING)

        def read_history(row: int, length: int) -> Any:
            slot = int(input_batch.idx_mapping_np[row])
            return self._states.all_token_ids.gpu[slot, :length].cpu().numpy()

        keys, history_lens = list(input_batch.req_ids), packed[:batch].tolist()
        return Batch(keys, history_lens, new_counts.tolist(), new_tokens, k, read_history)

    def _pack(self, slots: torch.Tensor, num_sampled: torch.Tensor, batch: int) -> torch.Tensor:
        """These are queued behind the forward pass, so they add little to the wait for it."""
        views = self._views(batch)
        histories = self._states.all_token_ids.gpu
        torch.index_select(self._states.total_len.gpu, 0, slots, out=views.history_lens)
        views.new_counts.copy_(num_sampled)
        torch.sub(views.history_lens, views.new_counts, out=views.starts)
        views.starts.add_(slots, alpha=histories.shape[1])
        torch.add(views.starts_column, self._device_columns, out=views.positions)
        views.positions.clamp_(max=histories.numel() - 1)  # The last slot has no row after it.
        torch.take(histories, views.positions, out=views.new_tokens)
        return views.packed

    def _cut_views(self, batch: int) -> _Views:
        width = len(self._columns)
        packed = self._packed[: batch * (_HEADER_FIELDS + width)]
        history_lens, new_counts = packed[: _HEADER_FIELDS * batch].view(_HEADER_FIELDS, batch)
        new_tokens = packed[_HEADER_FIELDS * batch :].view(batch, width)
        starts = self._starts[:batch]
        positions = self._positions[:batch]
        return _Views(
            packed, history_lens, new_counts, new_tokens, starts, starts[:, None], positions
        )
