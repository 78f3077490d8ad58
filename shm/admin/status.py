"""Read a daemon's counters from its segment, without asking any of its processes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, fields

from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.latency import percentile_us
from ngramd.shm.wire.layout import ClientBlock


@dataclass(frozen=True)
class Traffic:
    """Each row of a step is a hit, a miss or a timeout, unless k was 0."""

    steps: int
    hits: int
    misses: int
    timeouts: int
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True)
class ClientStatus(Traffic):
    """Since this client attached."""

    pid: int


@dataclass(frozen=True)
class WorkerStatus:
    pid: int
    restarts: int
    requests: int
    unindexed_requests: int
    memory_bytes: int
    memory_refusals: int
    malformed_records: int
    drafts: int


@dataclass(frozen=True)
class DaemonStatus(Traffic):
    """Since the daemon started."""

    name: str
    pid: int
    ready: bool
    uptime_s: int
    restarts: int
    memory_bytes: int
    memory_limit_bytes: int
    segment_bytes: int
    corpus_bytes: int
    stored_tokens: int  # Ever put into the corpus, by a snapshot too.
    latency_us: dict[str, float | None]
    workers: list[WorkerStatus]
    clients: list[ClientStatus]


def take_status(segment: Segment) -> DaemonStatus:
    control = segment.control
    workers = [
        WorkerStatus(
            pid=block.pid,
            restarts=block.restarts,
            requests=block.counters.requests,
            unindexed_requests=block.counters.unindexed_requests,
            memory_bytes=block.counters.memory_bytes,
            memory_refusals=block.counters.memory_refusals,
            malformed_records=block.counters.malformed_records,
            drafts=block.counters.drafts,
        )
        for block in control.workers[: segment.workers]
    ]
    buckets = latency_buckets(segment)
    names = [field.name for field in fields(Traffic)]
    return DaemonStatus(
        name=segment.name,
        pid=control.header.pid,
        ready=bool(control.header.ready),
        uptime_s=int(time.time()) - control.header.started_unix_s,
        restarts=sum(worker.restarts for worker in workers),
        memory_bytes=sum(worker.memory_bytes for worker in workers),
        memory_limit_bytes=control.header.memory_limit_bytes,
        segment_bytes=segment.geometry.segment_bytes,
        corpus_bytes=control.header.corpus_bytes,
        stored_tokens=count_stored_tokens(segment),
        latency_us={f"p{percent}": percentile_us(buckets, percent) for percent in (50, 90, 99)},
        workers=workers,
        clients=[_client_status(block, names) for block in control.clients if block.pid],
        **{name: sum(getattr(block.traffic, name) for block in control.clients) for name in names},
    )


def count_stored_tokens(segment: Segment) -> int:
    return sum(block.counters.stored_tokens for block in segment.control.workers)


def latency_buckets(segment: Segment) -> list[int]:
    seats = (block.latency_buckets for block in segment.control.clients)
    return [sum(bucket) for bucket in zip(*seats, strict=True)]


def _client_status(block: ClientBlock, names: Sequence[str]) -> ClientStatus:
    now, before = block.traffic, block.traffic_before
    own = {name: getattr(now, name) - getattr(before, name) for name in names}
    return ClientStatus(pid=block.pid, **own)
