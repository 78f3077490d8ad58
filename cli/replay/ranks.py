"""Replay in several real ranks, each of which decodes from the drafts that it was sent."""

import ctypes
import multiprocessing
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Final, NamedTuple

import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.spool import Spool
from ngramd.cli.replay.engine import replay
from ngramd.cli.replay.figures import Outcome
from ngramd.cli.replay.settings import ReplaySettings
from ngramd.integration.distributed.group import GroupProposer

_PROGRESS_INTERVAL_S: Final = 0.1


class _Job(NamedTuple):
    daemon_name: str
    ranks: int
    requests: Spool
    settings: ReplaySettings
    folder: Path  # It holds the rendezvous file and the outcomes, and is private to this user.
    requests_finished: ctypes.c_int64


def replay_in_ranks(
    daemon_name: str,
    ranks: int,
    requests: Spool,
    settings: ReplaySettings,
    on_progress: Callable[[int], None],
) -> Outcome:
    """Return rank 0's outcome, having checked that every rank counted the same."""
    with tempfile.TemporaryDirectory(prefix="ngramd-replay-") as folder:
        finished = multiprocessing.RawValue(ctypes.c_int64)
        job = _Job(daemon_name, ranks, requests, settings, Path(folder), finished)
        _run_ranks(job, on_progress)
        outcomes: list[Outcome] = [
            pickle.loads((job.folder / f"outcome-{rank}").read_bytes()) for rank in range(ranks)
        ]
    for rank, outcome in enumerate(outcomes):
        if outcome.tenants != outcomes[0].tenants:
            raise ReplayError(f"rank {rank} got other drafts than rank 0")
    return outcomes[0]


def _run_ranks(job: _Job, on_progress: Callable[[int], None]) -> None:
    context = start_processes(_run_rank, (job,), job.ranks, join=False)  # type: ignore[no-untyped-call]
    reported = 0
    try:
        is_over = False
        while not is_over:
            is_over = context.join(_PROGRESS_INTERVAL_S)
            finished = job.requests_finished.value
            on_progress(finished - reported)
            reported = finished
    except ProcessException as error:
        cause = str(error).strip().splitlines()[-1]
        raise ReplayError(f"rank {error.error_index} failed: {cause}") from error
    finally:
        for process in context.processes:
            process.kill()
            process.join()


def _run_rank(rank: int, job: _Job) -> None:
    def note_progress(count: int) -> None:
        if rank == 0:
            job.requests_finished.value += count

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # The ranks share this host, so listen nowhere else.
    rendezvous = f"file://{job.folder / 'rendezvous'}"
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=job.ranks)
    settings = job.settings
    with GroupProposer(
        batch_max=settings.concurrency, k_max=settings.k, name=job.daemon_name, deadline_ms=None
    ) as proposer:
        outcome = replay(proposer, job.requests, settings, note_progress)
    (job.folder / f"outcome-{rank}").write_bytes(pickle.dumps(outcome))
    dist.barrier()
    dist.destroy_process_group()
