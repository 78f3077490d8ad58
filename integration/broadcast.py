"""Carry rank 0's drafts to the rest of its group, in one tensor of a fixed shape."""

import contextlib
from collections.abc import Iterator
from typing import Final, NamedTuple

import torch
import torch.distributed as dist

from ngramd.shm import DaemonError
from ngramd.shm.limits import PADDING

_FAILURE_BYTES_MAX: Final = 1024


class GroupDrafts(NamedTuple):
    tokens: torch.Tensor
    """int32 `[batch, k]` on the group's device, padded with -1. The next step writes over it."""

    def tolist(self) -> list[list[int]]:
        """The drafts without their padding."""
        rows: list[list[int]] = self.tokens.tolist()
        return [row[: row.index(PADDING)] if PADDING in row else row for row in rows]


class DraftBroadcast:
    def __init__(
        self, group: dist.ProcessGroup | None, batch_max: int, k_max: int, device: torch.device
    ) -> None:
        """A `group` of None is this process alone."""
        self._group = group if group is not None and group.size() > 1 else None
        self._source = 0 if self._group is None else dist.get_global_rank(self._group, 0)
        self.is_leader = group is None or group.rank() == 0
        self._drafts = torch.full((batch_max, k_max), PADDING, dtype=torch.int32, device=device)
        self._host_drafts = self._drafts.cpu()  # The same tensor, on a CPU.
        self.host_array = self._host_drafts.numpy()

    @contextlib.contextmanager
    def shared_failure(self) -> Iterator[None]:
        """For start-up: if rank 0 raises inside, every rank raises, and with the reason."""
        failure = torch.zeros(_FAILURE_BYTES_MAX, dtype=torch.uint8)
        try:
            yield
        except BaseException as error:
            reason = f"{type(error).__name__}: {error}".encode(errors="replace")[: len(failure)]
            failure[: len(reason)] = torch.tensor(list(reason), dtype=torch.uint8)
            raise
        finally:
            failure = failure.to(self._drafts.device)
            self._broadcast(failure)
        if reason := bytes(failure.tolist()).rstrip(b"\0"):
            raise DaemonError(f"rank 0 has no daemon. {reason.decode(errors='replace')}")

    def __enter__(self) -> None:
        """Inside, rank 0 writes the step's drafts into `host_array`."""
        if self.is_leader:
            self.host_array.fill(PADDING)

    def __exit__(self, *_exception: object) -> None:
        """Broadcast, even if something was raised, so that no rank waits alone."""
        if self.is_leader and self._drafts is not self._host_drafts:
            self._drafts.copy_(self._host_drafts)
        self._broadcast(self._drafts)

    def drafts(self, batch: int, k: int) -> GroupDrafts:
        return GroupDrafts(self._drafts[:batch, :k])

    def _broadcast(self, tensor: torch.Tensor) -> None:
        if self._group is not None:
            dist.broadcast(tensor, self._source, self._group)
