"""Carry rank 0's drafts to the rest of its group, in one tensor of a fixed shape."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Final, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

from ngramd.integration.transfers import CACHED_VIEWS_MAX, HOST, Upload, new_buffer
from ngramd.shm import DaemonError
from ngramd.shm.limits import PADDING

if TYPE_CHECKING:
    from ngramd.shm import Drafts

_FAILURE_BYTES_MAX: Final = 1024

# The rows of a batch that were drafted for, or None for all of them, and their drafts.
RowDrafts: TypeAlias = "tuple[list[int] | None, Drafts]"


class GroupDrafts(NamedTuple):
    tokens: torch.Tensor
    """int32 `[batch, k]` on the group's device, padded with -1. The next step writes over it."""

    def tolist(self) -> list[list[int]]:
        """The drafts without their padding."""
        rows: list[list[int]] = self.tokens.tolist()
        return [row[: row.index(PADDING)] if PADDING in row else row for row in rows]


class DraftBroadcast:
    def __init__(
        self,
        group: dist.ProcessGroup | None,
        batch_max: int,
        k_max: int,
        device: torch.device,
        has_confidences: bool = False,
        send: Callable[[torch.Tensor], object] | None = None,
    ) -> None:
        """A `group` of None is this process alone.

        An engine that has its own way to `send` a device's tensor from rank 0 gives a CPU's group.
        """
        self._send = send
        self._group = group if group is not None and group.size() > 1 else None
        self._source = 0 if self._group is None else dist.get_global_rank(self._group, 0)
        self.is_leader = group is None or group.rank() == 0
        # The tokens, and below them the bits of their confidences.
        self._message = new_buffer(((1 + has_confidences) * batch_max, k_max), torch.int32, device)
        self._tokens = tokens = self._message[:batch_max]
        self.confidences = self._message[batch_max:].view(torch.float32)
        self._has_confidences = has_confidences
        self.drafts = functools.lru_cache(CACHED_VIEWS_MAX)(
            lambda batch, k: GroupDrafts(tokens[:batch, :k])
        )
        if self.is_leader:
            self._upload = None if device == HOST else Upload(self._message, device)
            host_message = self._upload.array if self._upload else self._message.numpy()
            self.host_tokens = host_message[:batch_max]
            self.host_confidences = host_message[batch_max:].view(np.float32)

    @contextlib.contextmanager
    def shared_failure(self) -> Iterator[None]:
        """For start-up: if rank 0 raises inside, every rank raises, and with the reason."""
        failure = new_buffer((_FAILURE_BYTES_MAX,), torch.uint8, HOST)
        try:
            yield
        except BaseException as error:
            reason = f"{type(error).__name__}: {error}".encode(errors="replace")[: len(failure)]
            failure.numpy()[: len(reason)] = list(reason)
            raise
        finally:
            failure = failure.to(HOST if self._send else self._message.device)
            self._broadcast(failure)
        if reason := bytes(failure.tolist()).rstrip(b"\0"):
            raise DaemonError(f"rank 0 has no daemon. {reason.decode(errors='replace')}")

    def load(self, row_drafts: "RowDrafts | None") -> None:
        """Rank 0 passes its drafts, if it has any. If this raises, none will be sent."""
        try:
            if self.is_leader:
                self._load(row_drafts)
        except BaseException:
            self._clear()
            raise

    def upload(self) -> None:
        """In place of `load`, where the device's stream itself has the host's arrays written."""
        if self._upload:
            self._upload.send()

    def send(self) -> None:
        """Every rank calls this in every step, whatever went wrong: no rank may wait alone."""
        if self._send and self._group is not None:
            self._send(self._message)
        else:
            self._broadcast(self._message)

    def _load(self, row_drafts: "RowDrafts | None") -> None:
        if self._upload is None:
            self._write(row_drafts)
        elif row_drafts and np.count_nonzero(row_drafts[1].lengths):
            self._upload.wait()
            self._write(row_drafts)
            self._upload.send()
        else:
            self._clear()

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
            places = (slice(batch) if rows is None else rows, slice(k))
            self.host_tokens[places] = tokens
            if self._has_confidences:
                self.host_confidences[places] = drafts.confidences

    def _broadcast(self, tensor: torch.Tensor) -> None:
        if self._group is not None:
            dist.broadcast(tensor, self._source, self._group)
