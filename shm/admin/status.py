"""Read a daemon's counters from its segment, without asking any of its processes."""

import time
from dataclasses import dataclass, fields
from typing import Any

from ngramd.shm.admin.counters import (
    EngineUsage,
    Usage,
    copy_fields,
    name_of,
    read_counters,
    read_engines,
)
from ngramd.shm.admin.switches import read_switches
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.latency import percentile_us
from ngramd.shm.wire.layout import NAMED_COUNTERS_MAX, ClientSlot, Control, read_text


@dataclass(frozen=True)
class Traffic:
    """Counts of steps and rows. Each row is a hit, a miss or a timeout, unless k was 0."""

    steps: int
    hits: int
    misses: int
    timeouts: int
    drafted_tokens: int
    accepted_tokens: int
    hurried: int  # Rows that asked for a cheaper draft, for lack of time.
    shed: int  # The timeouts that were never sent to a worker, for lack of time.


@dataclass(frozen=True)
class ClientStatus(Traffic):
    """One client's traffic since it attached."""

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
    """The state of the corpus. Its sizes in bytes are parts of `DaemonStatus.corpus_bytes`."""

    fill: float  # From 0 to 1.
    held_bytes: int
    pinned_bytes: int
    tenants: int
    share_bytes: int  # Each tenant's share.
    evicted_responses: int
    retention_s: int | None
    snapshot_age_s: int | None  # The uptime before the first save; None with no state folder.
    save_failures: int


@dataclass(frozen=True)
class FleetStatus:
    address: str  # Without credentials.
    problem: str | None  # Why the log cannot be reached.
    lag_s: float  # The time since this host last caught up with the log.
    sent_tokens: int
    received_tokens: int  # Only tokens that were new to this host count.


@dataclass(frozen=True)
class DaemonStatus(Traffic):
    """The state of the daemon, and its traffic since it started."""

    name: str
    pid: int
    ready: bool
    uptime_s: int
    restarts: int
    memory_bytes: int
    memory_limit_bytes: int
    segment_bytes: int
    corpus_bytes: int
    stored_tokens: int  # All tokens ever put into the corpus, including those from snapshots.
    corpus: CorpusStatus
    fleet: FleetStatus | None
    latency_us: dict[str, float | None]
    workers: list[WorkerStatus]
    clients: list[ClientStatus]
    by_engine: dict[str, EngineUsage]
    by_namespace: dict[str, Usage]
    switches: dict[str, dict[str, Any]]  # By engine, also for one that is not attached.


def take_status(segment: Segment) -> DaemonStatus:
    control = segment.control
    workers = [
        copy_fields(WorkerStatus, slot.counters, pid=slot.pid, restarts=slot.restarts)
        for slot in control.workers[: segment.workers]
    ]
    buckets, switches = latency_buckets(segment), read_switches(control.switches)
    traffic = {
        field.name: sum(getattr(slot.traffic, field.name) for slot in control.clients)
        for field in fields(Traffic)
    }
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
        by_engine=read_engines(control.engines, switches),
        switches={engine: switch._asdict() for engine, switch in switches.items()},
        by_namespace=read_counters(control.namespaces),
        clients=[_client_status(control, slot) for slot in control.clients if slot.pid],
        **traffic,
    )


def count_stored_tokens(segment: Segment) -> int:
    by_workers = sum(slot.counters.stored_tokens for slot in segment.control.workers)
    return by_workers + segment.control.header.loaded_tokens + segment.control.fleet.received_tokens


def latency_buckets(segment: Segment) -> list[int]:
    histograms = (slot.latency_buckets for slot in segment.control.clients)
    return [sum(bucket) for bucket in zip(*histograms, strict=True)]


def _corpus_status(control: Control) -> CorpusStatus:
    figures = control.corpus
    saved_s = figures.saved_unix_ms / 1000 or control.header.started_unix_s
    return copy_fields(
        CorpusStatus,
        figures,
        fill=round(figures.held_bytes / max(control.header.corpus_bytes, 1), 4),
        retention_s=figures.retention_s or None,
        snapshot_age_s=int(time.time() - saved_s) if figures.has_state_dir else None,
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


def _client_status(control: Control, slot: ClientSlot) -> ClientStatus:
    traffic = {
        field.name: getattr(slot.traffic, field.name) - getattr(slot.traffic_before, field.name)
        for field in fields(Traffic)
    }
    engine = name_of(control.engines.items[slot.engine % NAMED_COUNTERS_MAX])
    return ClientStatus(pid=slot.pid, engine=engine, **traffic)
