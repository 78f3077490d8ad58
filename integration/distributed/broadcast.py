"""Carry rank 0's drafts to the rest of its group, in one tensor of a fixed shape."""

import contextlib
import functools
from collections.abc import Callable, Iterator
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
    """Broadcast drafts. If the engine supplies `send` to do that, `group` must be a CPU group."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        batch_max: int,
        k_max: int,
        device: torch.device,
        has_confidences: bool = False,
        send: Callable[[torch.Tensor], object] | None = None,
        has_trees: bool = False,
    ) -> None:
        super().__init__(group, HOST if send else device)
        self._send, self._has_confidences = send, has_confidences
        # The message has the tokens, then their confidences' bits, then a byte per parent offset.
        offset_row = (1 + has_confidences) * batch_max
        offset_rows = -(-batch_max // torch.int32.itemsize) if has_trees else 0
        self._message = new_buffer((offset_row + offset_rows, k_max), torch.int32, device)
        self._tokens = self._message[:batch_max]
        self.confidences = self._message[batch_max:offset_row].view(torch.float32)
        self._parent_offsets = self._message[offset_row:].view(torch.uint8).view(-1, k_max)
        self.drafts = functools.lru_cache(CACHED_VIEWS_MAX)(
            functools.partial(_view_drafts, self._tokens, self._parent_offsets)
        )
        if self.is_leader:
            self._upload = None if device == HOST else Upload(self._message, device)
            host_message = self._upload.array if self._upload else self._message.numpy()
            self.host_tokens = host_message[:batch_max]
            self.host_confidences = host_message[batch_max:offset_row].view(np.float32)
            self._host_parent_offsets = host_message[offset_row:].view(np.uint8).reshape(-1, k_max)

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
                self._clear()
        except BaseException:
            self._clear()
            raise

    def upload(self) -> None:
        """Queue the copy to the device. Use this and not `load` after an async step."""
        if self._upload:
            self._upload.send()

    def send(self) -> None:
        """Broadcast the message. Call this on every rank even after an error, or the rest hang."""
        if self._send and self.has_others:
            self._send(self._message)
        else:
            self.broadcast(self._message)

    def _clear(self) -> None:
        self._tokens.fill_(PADDING)
        if self._has_confidences:
            self.confidences.zero_()

    def _write(self, row_drafts: "RowDrafts | None") -> None:
        self.host_tokens.fill(PADDING)
        if self._has_confidences:
            self.host_confidences.fill(0)
        if row_drafts:
            rows, drafts = row_drafts
            tokens = drafts.tokens
            batch, k = tokens.shape
            positions = (slice(batch) if rows is None else rows, slice(k))
            self.host_tokens[positions] = tokens
            if self._has_confidences:
                self.host_confidences[positions] = drafts.confidences
            # After a client's first tree all its drafts have offsets, so stale ones never remain.
            if (parent_offsets := drafts._read_section(BRANCHED)) is not None:
                self._host_parent_offsets[positions] = parent_offsets


def _view_drafts(
    tokens: torch.Tensor, parent_offsets: torch.Tensor, batch: int, k: int
) -> GroupDrafts:
    return GroupDrafts(tokens[:batch, :k], parent_offsets[:batch, :k] if len(parent_offsets) else 0)
