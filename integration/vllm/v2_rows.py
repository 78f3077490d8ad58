"""Gather a step's new tokens from the V2 runner's tensors. This has not run on a GPU."""

import functools
from typing import Any

import torch

from ngramd.integration.core.async_steps import Sampled
from ngramd.integration.distributed.transfers import CACHED_VIEWS_MAX, new_buffer


class _Views:
    """Slice the reader's buffers to one batch size and window."""

    def __init__(
        self, packed: torch.Tensor, positions: torch.Tensor, batch: int, window: int
    ) -> None:
        self.packed = packed[: batch * (1 + window)]  # The next two, end to end.
        self.history_lens, self.lens_column = packed[:batch], packed[:batch, None]
        self.windows = self.packed[batch:].view(batch, window)
        self.positions = positions[: batch * window].view(batch, window)


class RowReader:
    """Read each row's last tokens in three kernels, since the device idles until it has drafts."""

    def __init__(self, req_states: Any, batch_max: int, k_max: int, device: torch.device) -> None:
        self._states = req_states
        # A step yields at most a whole draft and the model's own token.
        self._window_max = window_max = min(k_max + 1, req_states.all_token_ids.gpu.shape[1])
        packed = new_buffer((batch_max * (1 + window_max),), torch.int32, device)
        positions = new_buffer((batch_max * window_max,), torch.int64, device)
        offsets = torch.arange(-window_max, 0, device=device)
        self._views = functools.lru_cache(CACHED_VIEWS_MAX)(
            lambda batch, window: (_Views(packed, positions, batch, window), offsets[-window:])
        )

    def read_old_history(self, input_batch: Any, num_sampled: torch.Tensor, row: int) -> Any:
        """Return a row's history without this step's tokens. This waits for the device."""
        slot = int(input_batch.idx_mapping_np[row])
        length = int(self._states.total_len.gpu[slot]) - int(num_sampled[row])
        return self._states.all_token_ids.gpu[slot, :length].cpu().numpy()

    def gather(self, input_batch: Any, num_sampled: torch.Tensor) -> Sampled:
        verified = input_batch.num_draft_tokens_per_req
        longest = 0 if verified is None else int(verified.max())
        window = min(1 << longest.bit_length(), self._window_max)  # Few sizes need few views.
        slots, (views, offsets) = input_batch.idx_mapping, self._views(input_batch.num_reqs, window)
        torch.index_select(self._states.total_len.gpu, 0, slots, out=views.history_lens)
        # A position before a history's start is negative, and reads the unused end of its row.
        torch.add(views.lens_column, offsets, out=views.positions)
        indices = slots[:, None], views.positions
        torch.ops.aten.index.Tensor_out(self._states.all_token_ids.gpu, indices, out=views.windows)
        return Sampled(views.packed, num_sampled, window, 0 if verified is None else verified)
