"""A proposer for a `torch.distributed` group: rank 0 asks the daemon, and broadcasts."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import torch
import torch.distributed as dist

from ngramd.shm import DaemonError, DraftOptions
from ngramd.shm.arguments import as_int_in_range
from ngramd.shm.launch import PRIVATE_WORKERS
from ngramd.shm.limits import DEFAULT_DEADLINE_MS, DRAFT_LEN_MAX, PADDING, REQUESTS_MAX

if TYPE_CHECKING:
    from ngramd.integration.leader import Leader

_FAILURE_BYTES_MAX: Final = 1024


class GroupDrafts(NamedTuple):
    tokens: torch.Tensor
    """int32 `[batch, k]` on the group's device, padded with -1. The next step writes over it."""

    def tolist(self) -> list[list[int]]:
        """The drafts without their padding."""
        rows: list[list[int]] = self.tokens.tolist()
        return [row[: row.index(PADDING)] if PADDING in row else row for row in rows]


class GroupProposer:
    """`Client`'s `open`, `propose` and `finish` for a whole group.

    Every rank builds one and makes the same calls in the same order. Only the group's rank 0
    attaches to a daemon: the one called `name`, or else a private one with `workers` workers.
    Only rank 0 reads tokens and options, so the other ranks may pass None for them.

    Each step is one broadcast of an int32 `[batch_max, k_max]` tensor on `device`, which is by
    default the current GPU if the group uses NCCL, and the CPU otherwise.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        batch_max: int = 256,
        k_max: int = 16,
        name: str | None = None,
        workers: int = PRIVATE_WORKERS,
        deadline_ms: float | None = DEFAULT_DEADLINE_MS,
        device: torch.device | str | None = None,
    ) -> None:
        self._batch_max = as_int_in_range(batch_max, "batch_max", 1, REQUESTS_MAX)
        self._k_max = as_int_in_range(k_max, "k_max", 1, DRAFT_LEN_MAX)
        self._group = group
        rank = dist.get_rank(group)
        if rank < 0:
            raise ValueError("this process is not a member of the group")
        self._source = dist.get_global_rank(group, 0) if group is not None else 0
        self._is_alone = dist.get_world_size(group) == 1
        if device is None:
            device = "cuda" if dist.get_backend(group) == dist.Backend.NCCL else "cpu"
        shape = (self._batch_max, self._k_max)
        self._drafts = torch.full(shape, PADDING, dtype=torch.int32, device=device)
        self._host_drafts = self._drafts.cpu()  # The same tensor, on a CPU.
        self._host_array = self._host_drafts.numpy()
        self._handles = itertools.count(1)
        self._open_requests: set[int] = set()
        self._leader: Leader | None = None
        self._attach(rank == 0, name, workers, deadline_ms)

    @property
    def daemon_name(self) -> str | None:
        """The daemon that this rank is attached to: None on all but rank 0."""
        return self._leader.daemon_name if self._leader else None

    def open(self, prompt_tokens: Any, options: DraftOptions | None = None) -> int:
        """Start a request, and return a handle that is the same on every rank.

        To raise here would keep rank 0 from the next broadcast. So if the prompt is refused, the
        request gets empty drafts, and rank 0's next `propose` raises once it has broadcast.
        """
        request = next(self._handles)
        self._open_requests.add(request)
        if self._leader:
            self._leader.open(request, _on_host(prompt_tokens), options)
        return request

    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> GroupDrafts:
        """Return the same drafts on every rank.

        Every call takes part in the broadcast, even one that raises. If rank 0's does, the other
        ranks get empty drafts.
        """
        try:
            if self._leader:
                self._host_array.fill(PADDING)
            self._check_step(requests, k)
            if self._leader:
                self._leader.draft(requests, _on_host(new_tokens), k, self._host_array)
        finally:
            if self._leader and self._drafts is not self._host_drafts:
                self._drafts.copy_(self._host_drafts)
            self._broadcast(self._drafts)
        if self._leader:
            self._leader.raise_open_error()
        return GroupDrafts(self._drafts[: len(requests), :k])

    def finish(self, request: int) -> None:
        self._check_open([request])
        self._open_requests.remove(request)
        if self._leader:
            self._leader.finish(request)

    def close(self) -> None:
        """Detach, and end the private daemon if there is one. This is not a collective call."""
        if self._leader:
            self._leader.close()

    def __enter__(self) -> "GroupProposer":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _attach(
        self, is_leader: bool, name: str | None, workers: int, deadline_ms: float | None
    ) -> None:
        """If rank 0 cannot attach, every rank raises, and with the reason."""
        failure = torch.zeros(_FAILURE_BYTES_MAX, dtype=torch.uint8)
        try:
            if is_leader:
                from ngramd.integration.leader import Leader  # The other ranks need no numba.

                self._leader = Leader(name, workers, deadline_ms)
        except BaseException as error:
            reason = f"{type(error).__name__}: {error}".encode(errors="replace")[: len(failure)]
            failure[: len(reason)] = torch.tensor(list(reason), dtype=torch.uint8)
            raise
        finally:
            failure = failure.to(self._drafts.device)
            self._broadcast(failure)
        if reason := bytes(failure.tolist()).rstrip(b"\0"):
            raise DaemonError(f"rank 0 has no daemon. {reason.decode(errors='replace')}")

    def _broadcast(self, tensor: torch.Tensor) -> None:
        if not self._is_alone:
            dist.broadcast(tensor, self._source, self._group)

    def _check_step(self, requests: Sequence[int], k: int) -> None:
        as_int_in_range(k, "k (see k_max)", 0, self._k_max)
        as_int_in_range(len(requests), "the batch's size (see batch_max)", 0, self._batch_max)
        self._check_open(requests)

    def _check_open(self, requests: Sequence[int]) -> None:
        if not self._open_requests.issuperset(requests):
            unknown = next(request for request in requests if request not in self._open_requests)
            raise ValueError(f"{unknown!r} is not an open request: finished, or never opened")


def _on_host(tokens: Any) -> Any:
    return tokens.cpu() if isinstance(tokens, torch.Tensor) else tokens
