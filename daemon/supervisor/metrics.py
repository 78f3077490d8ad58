"""Serve the segment's counters to Prometheus."""

import itertools
import socket
import socketserver
import sys
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Final

from prometheus_client import CollectorRegistry, Metric, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ngramd.daemon.supervisor.children import Child
from ngramd.daemon.supervisor.metrics_host import resolve_metrics_host
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.control import problems_of
from ngramd.shm.admin.counters import EngineUsage, Usage
from ngramd.shm.admin.status import DaemonStatus, latency_buckets, take_status
from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import MODES
from ngramd.shm.log import logger
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.latency import BUCKETS_PER_DOUBLING, bucket_limit_ns

_TRAFFIC_COUNTERS: Final = {
    "steps": "Calls for a batch of drafts.",
    "hits": "Drafts that came in time and held a token.",
    "misses": "Drafts that came in time and were empty.",
    "timeouts": "Drafts that did not come in time.",
    "drafted_tokens": "Tokens in drafts, without padding.",
    "accepted_tokens": "Drafted tokens that the request's next tokens began with.",
    "hurried": "Drafts that were requested in a cheaper form, for lack of time.",
    "shed": "Timeouts in which no draft was requested, for lack of time.",
}
_WORKER_COUNTERS: Final = {
    "restarts": "Times that the worker ended and was replaced.",
    "memory_refusals": "Histories and indexes refused for lack of memory.",
    "malformed_records": "Records that made the worker close a lane.",
}
_WORKER_GAUGES: Final = {
    "requests": "Open requests.",
    "memory_bytes": "Memory in histories and indexes.",
}
_USAGE_COUNTERS: Final = {  # The keys are the fields of `Usage`.
    "steps": "Steps that included one of its requests.",
    "rows": "Rows that wanted a draft.",
    "drafted_tokens": _TRAFFIC_COUNTERS["drafted_tokens"],
    "accepted_tokens": _TRAFFIC_COUNTERS["accepted_tokens"],
    "head_accepted_tokens": "Those of the accepted tokens that the model's draft head drafted.",
    "shadow_accepted_tokens": "Tokens that would have been accepted, in shadow mode.",
    "late": "Drafts that were requested, and did not come in time.",
    "shed": "Drafts that were not requested, for lack of time.",
    "waited_s": "Time that the engine waited for drafts in those steps.",
}
_SPEEDUP: Final = "The estimated speed with ngramd over that without. Shadow mode predicts it."
_ENGINE_GAUGES: Final = {  # The keys are the fields of `EngineUsage`.
    "draft_len": ("draft_length", "The draft positions that a request has lately had verified."),
    "verify_cost": ("verify_cost_ratio", "What a position for each request adds to a plain step."),
}
LIVENESS_PATH: Final = "/livez"
_HUNG_AFTER_S: Final = 5.0
_SOCKET_TIMEOUT_S: Final = 10
_BOOT_S: Final = 0.05


class Exporter(Child):
    """The exporter is a process, as the supervisor forks: it may have no threads, nor block."""

    def __init__(self, segment: Segment, config: DaemonConfig) -> None:
        super().__init__("the metrics exporter")
        host, port, registry = config.metrics_host, config.metrics_port or 0, CollectorRegistry()

        class Handler(MetricsHandler.factory(registry)):  # type: ignore[misc]
            timeout = _SOCKET_TIMEOUT_S

            def do_GET(self) -> None:  # noqa: N802
                if self.path != LIVENESS_PATH:
                    super().do_GET()
                    return
                status = HTTPStatus.OK if _is_live(segment) else HTTPStatus.SERVICE_UNAVAILABLE
                self.send_response(status)
                self.end_headers()

        class Server(socketserver.ThreadingTCPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
            allow_reuse_address = daemon_threads = True

            def handle_error(self, *_request: object) -> None:
                """Log a failed request, unless the scraper merely dropped the connection."""
                if not isinstance(sys.exc_info()[1], ConnectionError):
                    logger.exception("a request for the metrics failed")

        try:
            address = resolve_metrics_host(host)
            self._server = Server((str(address), port), Handler)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise DaemonError(f"cannot serve metrics on {host}:{port}: {cause}") from None
        asked = config.namespace_metrics
        shows_namespaces = address.is_loopback if asked is None else asked
        registry.register(_SegmentCollector(segment, shows_namespaces))

    def serve(self) -> None:
        self._server.serve_forever(poll_interval=60)

    def has_booted(self) -> bool:
        return time.monotonic() - self._started_s > _BOOT_S


def _is_live(segment: Segment) -> bool:
    """Return whether the daemon has started and its supervisor's loop runs.

    A restart fixes nothing else. The supervisor replaces a stalled worker by itself, and a daemon
    whose disk is full would lose its corpus.
    """
    header = segment.control.header
    return bool(header.ready and time.time() - header.last_tick_unix_ms / 1000 < _HUNG_AFTER_S)


class _SegmentCollector(Collector):
    def __init__(self, segment: Segment, shows_namespaces: bool) -> None:
        self._segment, self._shows_namespaces = segment, shows_namespaces

    def collect(self) -> Iterator[Metric]:
        status = take_status(self._segment)
        for name, meaning in _TRAFFIC_COUNTERS.items():
            yield CounterMetricFamily(f"ngramd_{name}", meaning, getattr(status, name))
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        started_s, limit = self._segment.control.header.started_unix_s, status.memory_limit_bytes
        yield gauge("ngramd_start_time_seconds", "The daemon's start, as a Unix time.", started_s)
        yield gauge("ngramd_clients", "Attached clients.", len(status.clients))
        yield gauge("ngramd_memory_limit_bytes", "The limit for all workers together.", limit)
        yield gauge("ngramd_corpus_bytes", "The corpus's size.", status.corpus_bytes)
        yield counter("ngramd_stored_tokens", "Tokens put into the corpus.", status.stored_tokens)
        families = ((CounterMetricFamily, _WORKER_COUNTERS), (GaugeMetricFamily, _WORKER_GAUGES))
        for family, meanings in families:
            for name, meaning in meanings.items():
                metric = family(f"ngramd_worker_{name}", meaning, labels=["worker"])
                for number, worker in enumerate(status.workers):
                    metric.add_metric([str(number)], getattr(worker, name))
                yield metric
        yield self._latency()
        is_healthy = not problems_of(self._segment)
        yield gauge("ngramd_healthy", "1 if `ngramd status` finds no problem.", is_healthy)
        yield from _corpus_metrics(status)
        yield from _usage_metrics("engine", status.by_engine)
        yield from _engine_metrics(status.by_engine)
        if self._shows_namespaces:
            yield from _usage_metrics("namespace", status.by_namespace)

    def _latency(self) -> Metric:
        running = list(itertools.accumulate(latency_buckets(self._segment)))
        doublings = range(BUCKETS_PER_DOUBLING - 1, len(running) - 1, BUCKETS_PER_DOUBLING)
        buckets = [(str(bucket_limit_ns(bucket) / 1e9), running[bucket]) for bucket in doublings]
        total_ns = sum(client_slot.latency_sum_ns for client_slot in self._segment.control.clients)
        return HistogramMetricFamily(
            "ngramd_step_latency_seconds",
            "Time that a client spent in a step.",
            [*buckets, ("+Inf", running[-1])],
            total_ns / 1e9,
        )


def _corpus_metrics(status: DaemonStatus) -> Iterator[Metric]:
    corpus, gauge, counter = status.corpus, GaugeMetricFamily, CounterMetricFamily
    yield gauge("ngramd_corpus_fill_ratio", "How full the corpus is.", corpus.fill)
    yield counter("ngramd_evicted_responses", "Responses evicted.", corpus.evicted_responses)
    if corpus.snapshot_age_s is not None:
        yield gauge("ngramd_snapshot_age_seconds", "The last save's age.", corpus.snapshot_age_s)
    yield counter("ngramd_save_failures", "Saves and purges that failed.", corpus.save_failures)
    if fleet := status.fleet:
        yield gauge("ngramd_fleet_lag_seconds", "Time since the log was fully read.", fleet.lag_s)
        has_problem = fleet.problem is not None
        yield gauge("ngramd_fleet_problem", "1 if the log cannot be read or written.", has_problem)


def _usage_metrics(kind: str, usages: Mapping[str, Usage]) -> Iterator[Metric]:
    label = "tenant_namespace" if kind == "namespace" else kind  # Kubernetes sets "namespace".
    for field, meaning in _USAGE_COUNTERS.items():
        name = "wait_seconds" if field == "waited_s" else field
        metric = CounterMetricFamily(f"ngramd_{kind}_{name}", meaning, labels=[label])
        for value, usage in usages.items():
            metric.add_metric([value], getattr(usage, field))
        yield metric
    yield _gauge_of(usages, "speedup", f"ngramd_{kind}_speedup_ratio", _SPEEDUP, label)


def _engine_metrics(engines: Mapping[str, EngineUsage]) -> Iterator[Metric]:
    for field, (name, meaning) in _ENGINE_GAUGES.items():
        yield _gauge_of(engines, field, f"ngramd_engine_{name}", meaning, "engine")
    modes = GaugeMetricFamily("ngramd_engine_mode", "1 for its mode.", labels=["engine", "mode"])
    for (name, engine), mode in itertools.product(engines.items(), MODES):
        modes.add_metric([name, mode], engine.mode == mode)
    yield modes


def _gauge_of(
    usages: Mapping[str, Usage], field: str, name: str, meaning: str, label: str
) -> Metric:
    """Return a gauge with no sample for a name whose figure is not known."""
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for value, usage in usages.items():
        if (figure := getattr(usage, field)) is not None:
            gauge.add_metric([value], figure)
    return gauge
