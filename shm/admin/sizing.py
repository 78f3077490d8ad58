"""How many workers an engine's private daemon gets."""

from typing import NamedTuple

from ngramd.shm.limits import LOAD_PER_WORKER, WORKERS_MAX
from ngramd.shm.options import load_of


class Sizing(NamedTuple):
    workers: int
    reason: str  # An explanation for the log.


def size_private_daemon(
    batch_max: int, drafter: str, cpus: int, engine_cpus: int, tree: bool = False
) -> Sizing:
    """Choose enough workers for a full batch, within the CPUs that the engine leaves free."""
    wanted = min(WORKERS_MAX, -(-batch_max * load_of(drafter, tree) // LOAD_PER_WORKER))
    workers = max(1, min(wanted, cpus - engine_cpus))
    reason = f"a batch of {batch_max} {drafter} requests wants {wanted}"
    if workers < wanted:
        reason += f", but the engine needs {engine_cpus} CPU(s) and has {cpus}"
    return Sizing(workers, reason)
