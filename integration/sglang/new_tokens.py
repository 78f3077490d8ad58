"""Keep each request's newest tokens on the device until its next step. This has not run on a GPU.

SGLang passes on only a step's last token, and reorders the rows in between. So the tokens are kept
by the request's slot, which is its row in SGLang's `req_to_token`. Nothing here waits.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ngramd.integration.core.async_steps import Sampled
from ngramd.integration.distributed.transfers import CACHED_VIEWS_MAX, new_buffer


class _Views(NamedTuple):
    packed: torch.Tensor  # The next two, end to end.
    history_lens: torch.Tensor
    windows: torch.Tensor
    counts: torch.Tensor
    columns: torch.Tensor


class NewTokens:
    def __init__(self, slots_max: int, nodes_max: int, device: torch.device) -> None:
        self._tokens = new_buffer((slots_max, nodes_max), torch.int32, device)
        self._counts = new_buffer((slots_max,), torch.int32, device)
        # A history is longer than SGLang's sequence by this much. The list mirrors the tensor.
        self._surplus = new_buffer((slots_max,), torch.int32, device).fill_(1)
        self._surplus_on_host = [1] * slots_max
        self._offsets = torch.arange(-nodes_max, 0, device=device)
        packed = new_buffer((slots_max * (1 + nodes_max),), torch.int32, device)
        counts = new_buffer((slots_max,), torch.int32, device)
        columns = new_buffer((slots_max, nodes_max), torch.int64, device)
        self._views = functools.lru_cache(CACHED_VIEWS_MAX)(
            lambda batch: _Views(
                packed[: batch * (1 + nodes_max)],
                packed[:batch],
                packed[batch : batch * (1 + nodes_max)].view(batch, nodes_max),
                counts[:batch],
                columns[:batch],
            )
        )

    def set_padding(self, slot: int, padding: int) -> None:
        """Say how many more tokens SGLang's prompt has than the history, for images and so on."""
        surplus = 1 - padding  # The newest token is not yet part of SGLang's sequence.
        if surplus != self._surplus_on_host[slot]:
            self._surplus[slot].fill_(surplus)
            self._surplus_on_host[slot] = surplus

    def keep(self, slots: torch.Tensor, tokens: torch.Tensor, counts: torch.Tensor | None) -> None:
        """Keep the first `counts` of each row of `tokens`, or else one."""
        self._tokens[:, : tokens.shape[1]].index_copy_(0, slots, tokens.int())
        if counts is None:
            self._counts.index_fill_(0, slots, 1)
        else:
            self._counts.index_copy_(0, slots, counts.int())

    def keep_from_host(self, slot: int, token: int) -> None:
        self._tokens[slot, 0].fill_(token)
        self._counts[slot].fill_(1)

    def gather(
        self, slots: torch.Tensor, sequence_lens: torch.Tensor, verified: NDArray[np.int32]
    ) -> Sampled:
        """Return the kept tokens of a batch, in buffers that the next call overwrites."""
        views = self._views(len(slots))
        torch.index_select(self._counts, 0, slots, out=views.counts)
        torch.index_select(self._surplus, 0, slots, out=views.history_lens)
        views.history_lens.add_(sequence_lens)
        # A column before a row's first token is negative, and reads the unused end of that row.
        torch.add(views.counts[:, None], self._offsets, out=views.columns)
        indices = slots[:, None], views.columns
        torch.ops.aten.index.Tensor_out(self._tokens, indices, out=views.windows)
        return Sampled(views.packed, views.counts, len(self._offsets), verified)
