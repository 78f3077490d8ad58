"""Draft for a `torch.distributed` group: rank 0 asks the daemon and broadcasts the drafts."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, Final

import torch
import torch.distributed as dist

import ngramd.shm
from ngramd.integration.distributed.broadcast import DraftBroadcast, GroupDrafts, RowDrafts
from ngramd.integration.distributed.transfers import HOST, Download
from ngramd.shm import DraftOptions
from ngramd.shm.admin.host import usable_cpus
from ngramd.shm.admin.private_daemon import PRIVATE_WORKERS, PrivateDaemon
from ngramd.shm.admin.sizing import size_private_daemon
from ngramd.shm.arguments import as_int_in_range, as_new_tokens
from ngramd.shm.limits import DEFAULT_DEADLINE_MS, DRAFT_LEN_MAX, REQUESTS_MAX
from ngramd.shm.log import logger
from ngramd.shm.options import DRAFTERS

_SAMPLER_DTYPES: Final = (torch.int32, torch.int64)


class GroupProposer:
    """Offer `Client`'s `open`, `propose` and `finish` to a whole group.

    Every rank builds one and makes the same calls in the same order. Only the group's rank 0
    attaches to a daemon: the one called `name`, or else a private one with `workers` workers.
    With `workers=None`, that one is sized for `batch_max` and the CPUs that the ranks leave free.
    Only rank 0 reads tokens and options, so the other ranks may pass None for them.

    Each step is one broadcast of about `5 * batch_max * k_max` bytes on `device`, which defaults
    to the current GPU if the group uses NCCL, and to the CPU otherwise. With a GPU, pass the new
    tokens as one contiguous tensor on it. Only rank 0 then waits for the GPU, once per step.
    """

    daemon_name: str | None = None  # Only rank 0 is attached to a daemon.

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        batch_max: int = 256,
        k_max: int = 16,
        name: str | None = None,
        workers: int | None = PRIVATE_WORKERS,
        deadline_ms: float | None = DEFAULT_DEADLINE_MS,
        device: torch.device | str | None = None,
    ) -> None:
        self._batch_max = as_int_in_range(batch_max, "batch_max", 1, REQUESTS_MAX)
        self._k_max = as_int_in_range(k_max, "k_max", 1, DRAFT_LEN_MAX)
        if dist.get_rank(group) < 0:
            raise ValueError("this process is not a member of the group")
        if device is None:
            device = "cuda" if dist.get_backend(group) == dist.Backend.NCCL else "cpu"
        device = torch.device(device)
        self._broadcast = DraftBroadcast(
            group or dist.group.WORLD, self._batch_max, self._k_max, device, has_trees=True
        )
        self._serials = itertools.count(1)
        # This maps each open request to its handle in the client, or to 0 if it has none there.
        self._handles: dict[int, int] = {}
        self._client: ngramd.shm.Client | None = None
        self._open_error: Exception | None = None
        with contextlib.ExitStack() as resources:
            with self._broadcast.shared_failure():
                if self._broadcast.is_leader:
                    if name is None:
                        workers = self._fit_workers(group) if workers is None else workers
                        name = resources.enter_context(PrivateDaemon(workers)).name
                    # `Client` loads numba on first use, which spares the other ranks.
                    client = ngramd.shm.Client.connect(name, deadline_ms)
                    self._client = resources.enter_context(client)
                    size_bytes = self._batch_max * (self._k_max + 1) * torch.int64.itemsize
                    self._download = None if device == HOST else Download(size_bytes, device)
                    self.daemon_name = name
            self._resources = resources.pop_all()

    def open(
        self, prompt_tokens: Any, options: DraftOptions | None = None, *, borrow: bool = False
    ) -> int:
        """Start a request, and return a handle that is the same on every rank.

        Raising here would keep rank 0 from the next broadcast. So if the prompt is refused, the
        request gets empty drafts, and rank 0's next `propose` raises once it has broadcast.
        """
        request = next(self._serials)
        self._handles[request] = 0
        if self._client:
            try:
                if isinstance(prompt_tokens, torch.Tensor):
                    prompt_tokens = prompt_tokens.cpu()
                self._handles[request] = self._client.open(prompt_tokens, options, borrow=borrow)
            except Exception as error:
                self._open_error = self._open_error or error
        return request

    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> GroupDrafts:
        """Return the same drafts on every rank.

        Every call takes part in the broadcast, even one that raises. If rank 0's does, the other
        ranks get empty drafts.
        """
        row_drafts = None
        try:
            k = self._check_step(requests, k)
            handles = self._find_handles(requests)
            if self._client:
                row_drafts = self._draft(self._client, handles, new_tokens, k)
        finally:
            try:
                self._broadcast.load(row_drafts)
            finally:
                self._broadcast.send()
        if (error := self._open_error) is not None:
            self._open_error = None
            raise error
        return self._broadcast.drafts(len(requests), k)

    def finish(self, request: int) -> None:
        (handle,) = self._find_handles([request])
        del self._handles[request]
        if self._client and handle:
            self._client.finish(handle)

    def close(self) -> None:
        """Detach, and end the private daemon if there is one. This is not a collective call."""
        self._resources.close()

    def __enter__(self) -> "GroupProposer":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _fit_workers(self, group: dist.ProcessGroup | None) -> int:
        """Size the daemon for the most expensive drafter, since requests choose theirs later."""
        drafter = max(DRAFTERS, key=lambda name: DRAFTERS[name].load)
        ranks = dist.get_world_size(group)
        sizing = size_private_daemon(self._batch_max, drafter, usable_cpus(), ranks)
        logger.info("the private daemon gets %d worker(s): %s", *sizing)
        return sizing.workers

    def _check_step(self, requests: Sequence[int], k: int) -> int:
        """Check a step's size, and return `k` as a plain int."""
        if type(k) is not int or not 0 <= k <= self._k_max or len(requests) > self._batch_max:
            k = as_int_in_range(k, "k (see k_max)", 0, self._k_max)
            as_int_in_range(len(requests), "the batch's size (see batch_max)", 0, self._batch_max)
        return k

    def _find_handles(self, requests: Sequence[int]) -> list[int]:
        try:
            return list(map(self._handles.__getitem__, requests))
        except KeyError as unknown:
            message = f"{unknown.args[0]!r} is not an open request: finished, or never opened"
            raise ValueError(message) from None

    def _draft(
        self, client: "ngramd.shm.Client", handles: list[int], new_tokens: Any, k: int
    ) -> RowDrafts:
        if type(new_tokens) is not list and isinstance(new_tokens, torch.Tensor):
            new_tokens = self._read_tensor(new_tokens)
        if all(handles):
            return None, client.propose(handles, new_tokens, k)
        tokens = as_new_tokens(new_tokens, len(handles))
        rows = [row for row, handle in enumerate(handles) if handle]  # The rest were refused.
        kept = [handles[row] for row in rows]
        return rows, client.propose(kept, [tokens[row] for row in rows], k)

    def _read_tensor(self, tokens: torch.Tensor) -> Any:
        if tokens.dtype not in _SAMPLER_DTYPES:
            return tokens.detach().cpu()  # The client converts it, or says what is wrong.
        if self._download and tokens.nbytes <= self._download.size_bytes:
            return self._download.read(tokens)
        return tokens.cpu().numpy()
