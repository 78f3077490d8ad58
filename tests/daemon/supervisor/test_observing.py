"""Status, metrics and logs."""

import json
import os
import re
import socket
import subprocess

import psutil
import pytest

from benchmarks.support.fleet_servers import free_port
from ngramd.daemon.supervisor.client_monitor import ClientMonitor
from ngramd.shm import Client, DaemonError, DraftOptions
from ngramd.shm.admin.control import find_problems, read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.latency import BUCKETS, bucket_limit_ns, percentile_us
from ngramd.shm.wire.layout import NAMED_COUNTERS_MAX
from tests.support.processes import (
    NGRAMD,
    ROOT,
    freeze,
    kill,
    ngramd,
    other_child,
    scrape,
    thaw,
    wait_until,
    worker_pids,
)
from tests.support.suffix_traffic import respond, suffix

ANY_MATCH = DraftOptions(prompt_lookup_min=1, prompt_lookup_max=8)
COUNTS = {
    "steps": 4,
    "hits": 2,
    "misses": 2,
    "timeouts": 2,
    "drafted_tokens": 7,
    "accepted_tokens": 2,
    "hurried": 0,
    "shed": 0,
}


def make_traffic(name):
    """Run steps that leave the daemon's counters at COUNTS."""
    with Client.connect(name, deadline_ms=500) as client:
        requests = [client.open([1, 2, 3], ANY_MATCH), client.open([7], ANY_MATCH)]
        assert client.propose(requests, [[1, -1], [8, -1]], 8).tolist() == [[2, 3, 1], []]
        assert client.propose(requests, [[2, 3, 9, 1], [9]], 4).tolist() == [[2, 3, 1, 2], []]
        client.propose(requests, [[5, 3], []], 0)  # A wrong first token: the 3 does not count.
        worker = worker_pids(name)[0]
        freeze(worker)
        client.propose(requests, [[1], [1]], 4)
        thaw(worker)


def listening(pid):
    return {connection.laddr for connection in psutil.Process(pid).net_connections()}


def test_status_keeps_hits_misses_and_timeouts_apart_after_the_client_has_left(
    name, start_daemon, caplog
):
    start_daemon(1)
    assert read_status(name).steps == 0
    make_traffic(name)
    assert f"worker 0 of daemon '{name}' missed the deadline" in caplog.text
    with Client.connect(name):
        status = json.loads(ngramd("status", "--name", name, "--json").stdout)
    assert {key: status[key] for key in COUNTS} == COUNTS
    (client,) = status["clients"]
    assert client == {"pid": os.getpid(), "engine": "unnamed", **dict.fromkeys(COUNTS, 0)}
    assert status["latency_us"]["p50"] < 490_000 < status["latency_us"]["p99"]
    assert status["healthy"]
    lines = [line.split() for line in ngramd("status", "--name", name).stdout.splitlines()]
    assert ["since", "start", *map(str, COUNTS.values())] in lines


def test_the_daemons_counts_equal_those_of_a_replay(name, start_daemon):
    start_daemon(1)
    trace = ROOT / "cli" / "demo_trace.jsonl"
    replayed = ngramd("replay", trace, "--name", name, "--json", "--concurrency=5")
    figures = json.loads(replayed.stdout)
    status = read_status(name)
    assert status.accepted_tokens == figures["accepted_tokens"] > 0
    assert (status.drafted_tokens, status.hits) == (figures["drafted_tokens"], figures["drafts"])
    assert status.hits + status.misses == figures["steps"]


def test_status_works_and_fails_the_health_check_when_a_process_hangs(name, start_daemon):
    supervisor = start_daemon(2)
    assert find_problems(name) == []
    freeze(supervisor.pid)
    try:
        freeze(worker_pids(name)[1])
        result = ngramd("status", "--name", name, check=False)
        assert result.returncode == 1
        assert "not healthy (worker 1 does not answer" in result.stdout
        wait_until(lambda: "the supervisor has stalled" in find_problems(name))
    finally:
        thaw(supervisor.pid)
    wait_until(lambda: find_problems(name) == [])


def test_metrics_are_off_by_default(start_daemon):
    assert listening(start_daemon(1).pid) == set()


def test_metrics_match_the_status_and_outlive_their_exporter(name, start_daemon):
    port = free_port()
    assert listening(start_daemon(1, metrics_port=port).pid) == {("127.0.0.1", port)}
    make_traffic(name)
    kill(other_child(name))
    with socket.create_connection(("127.0.0.1", port)):  # A silent scraper holds up no other.
        families = scrape(port)
    metrics = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert {key: metrics[(f"ngramd_{key}_total",)] for key in COUNTS} == COUNTS
    assert metrics["ngramd_worker_restarts_total", "0"] == 0
    assert metrics["ngramd_step_latency_seconds_bucket", "+Inf"] == 4
    assert metrics["ngramd_step_latency_seconds_bucket", "0.268435456"] <= 3
    assert metrics[("ngramd_step_latency_seconds_sum",)] > 0.49


def test_a_taken_metrics_port_fails_the_start(start_daemon):
    with socket.create_server(("127.0.0.1", 0)) as rival:
        port = rival.getsockname()[1]
        with pytest.raises(DaemonError, match=f"metrics on 127.0.0.1:{port}: Address already"):
            start_daemon(1, metrics_port=port)


def test_each_latency_falls_in_the_bucket_whose_limit_is_next_above_it():
    from numba import njit

    from ngramd.shm.client.counters import latency_bucket

    bucket_of = njit(lambda latency_ns: latency_bucket(latency_ns))
    for bucket in range(BUCKETS - 1):
        limit_ns = bucket_limit_ns(bucket)
        assert (bucket_of(limit_ns - 1), bucket_of(limit_ns)) == (bucket, bucket + 1)
    assert (bucket_of(0), bucket_of(10**15)) == (0, BUCKETS - 1)
    percentiles = [percentile_us([5, 0, 4, 1], percent) for percent in (50, 90, 99)]
    assert percentiles == [0.32, 0.448, 0.512]


def test_the_log_names_causes(name, tmp_path):
    log_file = tmp_path / "log"
    ngramd("start", "--name", name, "--detach", "--log-file", log_file, "--memory-limit=1MiB")
    try:
        kill(worker_pids(name)[0])
        wait_until(lambda: "worker 0 ended with signal 9" in log_file.read_text())
        with Client.connect(name, deadline_ms=None) as client:
            client.propose([client.open(list(range(300_000)))], [[]], 1)
        wait_until(lambda: "out of memory (see --memory-limit)" in log_file.read_text())
    finally:
        ngramd("stop", "--name", name)


def usage(port, kind):
    """Return each label's steps, rows, drafted, accepted, late and shed."""
    families, found = {family.name: family for family in scrape(port)}, {}
    for count in ("steps", "rows", "drafted_tokens", "accepted_tokens", "late", "shed"):
        for sample in getattr(families.get(f"ngramd_{kind}_{count}"), "samples", ()):
            found.setdefault(*sample.labels.values(), []).append(sample.value)
    return found


def test_each_engine_and_namespace_is_counted_under_its_own_name(name, start_daemon):
    start_daemon(1, metrics_port=(port := free_port()))
    odd, text = 'b"\\\n} é', list(range(10, 30))
    for _ in range(2):  # An engine that comes back goes on with its counts.
        with Client.connect(name, 20_000, engine_name=odd) as client:
            names = "a", odd, "a", None
            requests = [
                client.open(text, suffix(one, max_draft_tokens=n + 1))
                for n, one in enumerate(names)
            ]
            client.propose(requests, [text[:5]] * 4, 8)
            client.propose(requests, [text[5:7]] * 4, 0)
    with Client.connect(name, 100) as client:
        request = client.open([1], suffix("a"))
        freeze(worker := worker_pids(name)[0])
        client.propose([request], [[2]], 4)
        thaw(worker)
    assert usage(port, "engine") == {odd: [4, 8, 20, 14, 0, 0], "unnamed": [1, 1, 0, 0, 1, 0]}
    assert usage(port, "namespace") == {"a": [5, 5, 8, 6, 1, 0], odd: [4, 2, 4, 4, 0, 0]}
    status = read_status(name)
    assert status.by_namespace["a"].waited_s >= status.by_engine["unnamed"].waited_s > 0.09
    forget_namespace(name, odd)
    assert list(usage(port, "namespace")) == ["a"]


def test_namespaces_past_the_limit_share_a_count_until_others_are_idle(
    name, start_daemon, monkeypatch
):
    start_daemon(1, metrics_port=(port := free_port()), namespace_metrics=False)
    with Client.connect(name, None) as client:
        for number in range(NAMED_COUNTERS_MAX + 4):
            respond(client, f"user {number}", [1])
        counts = read_status(name).by_namespace
        assert (len(counts), counts[""].steps) == (NAMED_COUNTERS_MAX, 5)
        assert usage(port, "namespace") == {}
        monkeypatch.setattr("ngramd.daemon.supervisor.client_monitor._IDLE_S", -1)
        monitor = ClientMonitor(Segment.attach(name))
        for _ in range(2):
            respond(client, "user 7", [1])
            monitor.poll()
        respond(client, "new", [1])
        status = read_status(name)
    assert (set(status.by_namespace), set(status.by_engine)) == ({"", "user 7", "new"}, {"unnamed"})


def test_watch_shows_rates_and_outlasts_a_restart(name, start_daemon):
    start_daemon(1)
    command = [*NGRAMD, "status", "--name", name, "--watch"]
    with Client.connect(name, None, engine_name="big\x1b") as client:
        request = client.open([1], suffix("shop"))
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:

            def await_line(wanted):
                return next(line for line in watch.stdout if wanted in line)

            try:
                await_line("is healthy")
                for _ in range(200):
                    client.propose([request], [[1]], 4)
                while not re.match(r" *[1-9]\d* +[1-9]", await_line("big\\x1b")):
                    pass
                assert int(await_line("shop").split()[1]) > 0
                stop_daemon(name)
                await_line("no daemon named")
                start_daemon(1)
                await_line("is healthy")
            finally:
                watch.terminate()


def test_the_log_has_a_line_for_each_event(name, tmp_path):
    path = tmp_path / "log"
    ngramd("start", "--name", name, "--detach", "--workers=1", "--log-file", path)
    for _ in range(7):  # More than a fault's lines are limited to.
        count = path.read_text().count("detached")
        Client.connect(name, engine_name="a\nb").close()
        wait_until(lambda: path.read_text().count("detached") > count)  # noqa: B023
    kill(worker_pids(name)[0])
    wait_until(lambda: "is back" in path.read_text())
    stop_daemon(name)
    wait_until(lambda: "stopped" in path.read_text())
    lines = [
        re.sub(r"(?<=pid )\d+|(?<=client )\d+", "N", line.split("]: ")[1])
        for line in path.read_text().splitlines()
    ]
    assert lines == [
        "started: pid N, 1 worker(s)",
        *[rf"client N of the engine 'a\nb' {event}" for event in ("attached", "detached")] * 7,
        "worker 0 ended with signal 9; starting another",
        "worker 0 is back: pid N",
        "stopped",
    ]
