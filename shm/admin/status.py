"""Read a daemon's counters from its segment, without asking any of its processes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, fields

from ngramd.shm.admin.counters import Usage, name_of, read_counters
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.latency import percentile_us
from ngramd.shm.wire.layout import NAMED_COUNTERS_MAX, ClientSlot, Control, read_text


@dataclass(frozen=True)
class Traffic:
    """Each row of a step is a hit, a miss or a timeout, unless k was 0."""

    steps: int
    hits: int
    misses: int
    timeouts: int
    drafted_tokens: int
    accepted_tokens: int
    hurried: int  # Drafts that were asked for the cheap way, for lack of time.
    shed: int  # Of the timeouts: those that were not asked for, for lack of time.


@dataclass(frozen=True)
class ClientStatus(Traffic):
    """Since this client attached."""

    pid: int
    engine: str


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
class CorpusStatus:
    """Bytes are parts of `corpus_bytes`."""

    fill: float  # From 0 to 1.
    held_bytes: int
    pinned_bytes: int
    tenants: int
    share_bytes: int  # Each tenant's.
    evicted_responses: int
    retention_s: int | None
    snapshot_age_s: int | None  # With none yet, the uptime. None with no state folder.
    save_failures: int


@dataclass(frozen=True)
class FleetStatus:
    address: str  # Without credentials.
    problem: str | None  # Why the log cannot be reached.
    lag_s: float  # Since this host had last read all of the log.
    sent_tokens: int
    received_tokens: int  # That were new here.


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
    corpus: CorpusStatus
    fleet: FleetStatus | None
    latency_us: dict[str, float | None]
    workers: list[WorkerStatus]
    clients: list[ClientStatus]
    by_engine: dict[str, Usage]
    by_namespace: dict[str, Usage]


def take_status(segment: Segment) -> DaemonStatus:
    control = segment.control
    workers = [
        WorkerStatus(
            pid=worker_slot.pid,
            restarts=worker_slot.restarts,
            requests=worker_slot.counters.requests,
            unindexed_requests=worker_slot.counters.unindexed_requests,
            memory_bytes=worker_slot.counters.memory_bytes,
            memory_refusals=worker_slot.counters.memory_refusals,
            malformed_records=worker_slot.counters.malformed_records,
            drafts=worker_slot.counters.drafts,
        )
        for worker_slot in control.workers[: segment.workers]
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
        corpus=_corpus_status(control),
        fleet=_fleet_status(control),
        latency_us={f"p{percent}": percentile_us(buckets, percent) for percent in (50, 90, 99)},
        workers=workers,
        by_engine=read_counters(control.engines),
        by_namespace=read_counters(control.namespaces),
        clients=[
            _client_status(control, client_slot, names)
            for client_slot in control.clients
            if client_slot.pid
        ],
        **{
            name: sum(getattr(client_slot.traffic, name) for client_slot in control.clients)
            for name in names
        },
    )


def count_stored_tokens(segment: Segment) -> int:
    by_workers = sum(worker_slot.counters.stored_tokens for worker_slot in segment.control.workers)
    return by_workers + segment.control.header.loaded_tokens + segment.control.fleet.received_tokens


def latency_buckets(segment: Segment) -> list[int]:
    histograms = (client_slot.latency_buckets for client_slot in segment.control.clients)
    return [sum(bucket) for bucket in zip(*histograms, strict=True)]


def _corpus_status(control: Control) -> CorpusStatus:
    figures = control.corpus
    saved_s = figures.saved_unix_ms / 1000 or control.header.started_unix_s
    return CorpusStatus(
        fill=round(figures.held_bytes / max(control.header.corpus_bytes, 1), 4),
        held_bytes=figures.held_bytes,
        pinned_bytes=figures.pinned_bytes,
        tenants=figures.tenants,
        share_bytes=figures.share_bytes,
        evicted_responses=figures.evicted_responses,
        retention_s=figures.retention_s or None,
        snapshot_age_s=int(time.time() - saved_s) if figures.has_state_dir else None,
        save_failures=figures.save_failures,
    )


def _fleet_status(control: Control) -> FleetStatus | None:
    figures = control.fleet
    if not (address := read_text(figures.address)):
        return None
    lag_s = time.time() - (figures.synced_unix_ms / 1000 or control.header.started_unix_s)
    problem = read_text(figures.problem) or None
    return FleetStatus(
        address, problem, round(lag_s, 3), figures.sent_tokens, figures.received_tokens
    )


def _client_status(control: Control, client_slot: ClientSlot, names: Sequence[str]) -> ClientStatus:
    now, before = client_slot.traffic, client_slot.traffic_before
    own = {name: getattr(now, name) - getattr(before, name) for name in names}
    return ClientStatus(
        pid=client_slot.pid,
        engine=name_of(control.engines.items[client_slot.engine % NAMED_COUNTERS_MAX]),
        **own,
    )
