"""Carry rank 0's drafts to the rest of its group, in one tensor of a fixed shape."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

from ngramd.integration.distributed.transfers import CACHED_VIEWS_MAX, HOST, Upload, new_buffer
from ngramd.shm import DaemonError
from ngramd.shm.limits import BRANCHED, PADDING

if TYPE_CHECKING:
    from ngramd.shm import Drafts

_FAILURE_BYTES_MAX: Final = 1024

# This pairs the rows that were drafted for (None for all of a batch's rows) with their drafts.
RowDrafts: TypeAlias = "tuple[list[int] | None, Drafts]"


@dataclass(frozen=True, eq=False)
class GroupDrafts:
    """One step's drafts are views of the broadcast tensor, so the next step overwrites them."""

    tokens: torch.Tensor  # int32 `[batch, k]` on the group's device, padded with -1.
    _parent_offsets: torch.Tensor | int = 0

    @property
    def parents(self) -> torch.Tensor:
        """Return what `Drafts.parents` would, in a new tensor. Read it before the next step."""
        tokens = self.tokens
        before = torch.arange(-1, tokens.shape[1] - 1, dtype=torch.int32, device=tokens.device)
        return torch.where(tokens == PADDING, -1, before - self._parent_offsets)

    def tolist(self) -> list[list[int]]:
        """Return the drafts without their padding."""
        rows: list[list[int]] = self.tokens.tolist()
        return [row[: row.index(PADDING)] if PADDING in row else row for row in rows]


class Ranks:
    """Broadcast from rank 0 of a group, in tensors on `device`. None is a group of one process."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device = HOST) -> None:
        self._group = group if group is not None and group.size() > 1 else None
        self._source = 0 if self._group is None else dist.get_global_rank(self._group, 0)
        self._device, self.has_others = device, self._group is not None
        self.is_leader = group is None or group.rank() == 0

    @contextlib.contextmanager
    def shared_failure(self) -> Iterator[None]:
        """Make every rank raise, with the reason, if rank 0 raises inside. Use it at start-up."""
        failure = new_buffer((_FAILURE_BYTES_MAX,), torch.uint8, HOST)
        try:
            yield
        except BaseException as error:
            reason = f"{type(error).__name__}: {error}".encode(errors="replace")[: len(failure)]
            failure.numpy()[: len(reason)] = list(reason)
            raise
        finally:
            failure = failure.to(self._device)
            self.broadcast(failure)
        if reason := bytes(failure.tolist()).rstrip(b"\0"):
            raise DaemonError(f"rank 0 has no daemon. {reason.decode(errors='replace')}")

    def broadcast(self, tensor: torch.Tensor) -> None:
        if self.has_others:
            dist.broadcast(tensor, self._source, self._group)


class DraftBroadcast(Ranks):
    """Broadcast drafts in a message of a fixed size, so that ranks cannot disagree about it."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        batch_max: int,
        k_max: int,
        device: torch.device,
        has_trees: bool = False,
    ) -> None:
        super().__init__(group, device)
        # The message has the tokens, and then a byte per parent offset.
        offset_rows = -(-batch_max // torch.int32.itemsize) if has_trees else 0
        self._message = new_buffer((batch_max + offset_rows, k_max), torch.int32, device)
        self._tokens = self._message[:batch_max]
        self._parent_offsets = self._message[batch_max:].view(torch.uint8).view(-1, k_max)
        self.drafts = functools.lru_cache(CACHED_VIEWS_MAX)(
            functools.partial(_view_drafts, self._tokens, self._parent_offsets)
        )
        if self.is_leader:
            self._upload = None if device == HOST else Upload(self._message, device)
            host_message = self._upload.array if self._upload else self._message.numpy()
            self._host_tokens = host_message[:batch_max]
            self._host_parent_offsets = host_message[batch_max:].view(np.uint8).reshape(-1, k_max)

    def load(self, row_drafts: "RowDrafts | None") -> None:
        """Put rank 0's drafts, if any, in the message. If this raises, the message has none."""
        if not self.is_leader:
            return
        try:
            if self._upload is None:
                self._write(row_drafts)
            elif row_drafts and np.count_nonzero(row_drafts[1].lengths):
                self._upload.wait()
                self._write(row_drafts)
                self._upload.send()
            else:
                self._tokens.fill_(PADDING)
        except BaseException:
            self._tokens.fill_(PADDING)
            raise

    def send(self) -> None:
        """Broadcast the message. Call this on every rank even after an error, or the rest hang."""
        self.broadcast(self._message)

    def _write(self, row_drafts: "RowDrafts | None") -> None:
        self._host_tokens.fill(PADDING)
        if row_drafts:
            rows, drafts = row_drafts
            tokens = drafts.tokens
            batch, k = tokens.shape
            positions = (slice(batch) if rows is None else rows, slice(k))
            self._host_tokens[positions] = tokens
            # After a client's first tree all its drafts have offsets, so stale ones never remain.
            if (parent_offsets := drafts._read_section(BRANCHED)) is not None:
                self._host_parent_offsets[positions] = parent_offsets


def _view_drafts(
    tokens: torch.Tensor, parent_offsets: torch.Tensor, batch: int, k: int
) -> GroupDrafts:
    return GroupDrafts(tokens[:batch, :k], parent_offsets[:batch, :k] if len(parent_offsets) else 0)
