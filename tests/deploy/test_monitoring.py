"""The alerts and the dashboard, on a real Prometheus that scrapes real daemons.

The rules are the shipped ones, with two seconds for each of their minutes.
"""

import contextlib
import http.client
import json
import logging
import os
import re
import resource
import subprocess
import threading
import time
import urllib.parse
import urllib.request

import pytest
import redis
import yaml

from benchmarks.support.fleet_servers import Valkey, free_port
from ngramd.daemon.supervisor.metrics import LIVENESS_PATH
from ngramd.shm import DaemonError
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.control import read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from ngramd.shm.admin.launch import launch, terminate
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.client.governor.verifier import Verifier
from tests.support.processes import (
    ROOT,
    freeze,
    replace_worker,
    run,
    thaw,
    unique_name,
    wait_until,
    worker_pids,
)
from tests.support.suffix_traffic import novel_text, suffix

PROGRAMS = ROOT / "build" / "prometheus" / "usr" / "bin"
RULES = ROOT / "deploy" / "alerts.yaml"
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}


def list_targets(folder, ports):
    targets = [{"targets": [f"127.0.0.1:{p}"], "labels": {"instance": n}} for n, p in ports.items()]
    (folder / "targets.new").write_text(json.dumps(targets))
    (folder / "targets.new").replace(folder / "targets.json")


@contextlib.contextmanager
def prometheus(folder, ports):
    """Yield a function that gives a query's series. Each daemon's instance is its key."""
    quick = re.sub(r"(?<=[\[ ])(\d+)m\b", lambda found: f"{2 * int(found[1])}s", RULES.read_text())
    folder.mkdir(exist_ok=True)
    (folder / "rules.yaml").write_text(quick)
    list_targets(folder, ports)
    discovery = {"files": ["targets.json"], "refresh_interval": "1s"}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "ngramd", "file_sd_configs": [discovery]}],
    }
    (folder / "prometheus.yml").write_text(yaml.dump(config))
    address, opener = (
        f"127.0.0.1:{free_port()}",
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )

    def query(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with opener.open(url, timeout=30) as response:
            return json.load(response)["data"]["result"]

    def is_up():
        assert server.poll() is None, "Prometheus has exited"
        with contextlib.suppress(OSError):
            return len(query("ngramd_healthy == 1")) == len(ports)

    command = [PROGRAMS / "prometheus", f"--web.listen-address={address}"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]  # Not Debian's own.
    with subprocess.Popen(command, cwd=folder) as server:
        try:
            wait_until(is_up, 120)
            yield query
        finally:
            server.kill()


def start(running, **settings):
    settings = {"corpus_bytes": 16 << 20, "metrics_port": free_port()} | settings
    config = DaemonConfig(unique_name(), 1, owner_pid=os.getpid(), **settings)
    running.callback(terminate, launch(config, subprocess.DEVNULL), config.name)
    return config


def keep_stepping(running, name, deadline_ms=5000, batch=2, prompt_len=50, wait_s=None):
    """With `wait_s`, it is a governed engine whose steps take 50 ms, and which waits so long."""
    verifier, logger = wait_s and Verifier(), logging.getLogger("ngramd")
    client = running.enter_context(EngineClient.start(name, deadline_ms, logger, verifier, True))
    stop = threading.Event()
    text = novel_text(prompt_len)
    requests = [client.open(text, suffix("shop")) for _ in range(batch)]

    def step():
        while not stop.wait(0.05):
            client.describe_step(batch, 0)
            client.assume_times(0.05, wait_s or 0)
            client.propose(requests, [text[:3]] * batch, 8)

    (thread := threading.Thread(target=step)).start()
    running.callback(thread.join)
    running.callback(stop.set)


def is_live(port):
    """As the manifests' probes ask."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as probe:
        probe.request("GET", LIVENESS_PATH)
        return probe.getresponse().status == 200


def test_promtool_accepts_the_rules_and_each_says_what_to_do():
    assert (
        f"{len(ALERTS)} rules found" in run(PROGRAMS / "promtool", "check", "rules", RULES).stdout
    )
    assert all(rule["annotations"]["action"] for rule in ALERTS.values())


def test_no_alert_fires_on_a_healthy_run_and_each_panel_has_data(tmp_path):
    with contextlib.ExitStack() as running:
        valkey = running.enter_context(contextlib.closing(Valkey()))
        daemon = start(
            running, fleet=valkey.url, state_dir=str(tmp_path / "state"), snapshot_interval_s=1
        )
        keep_stepping(running, daemon.name, wait_s=1e-6)
        query = running.enter_context(prometheus(tmp_path, {"healthy": daemon.metrics_port}))
        wait_until(lambda: query("count_over_time(up[1h]) > 25"), 120)  # Past every rule's wait.
        assert query('count_over_time(ALERTS{alertstate="firing"}[1h])') == []
        dashboard = json.loads((ROOT / "deploy" / "grafana-dashboard.json").read_text())
        expressions = [one["expr"] for panel in dashboard["panels"] for one in panel["targets"]]
        assert len(expressions) > 15
        for expression in expressions:
            series = query(expression.replace("$__rate_interval", "20s").replace("$instance", ".*"))
            assert [float(one["value"][1]) >= 0 for one in series] == [True], expression
        scraped = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = scraped.open(f"http://127.0.0.1:{daemon.metrics_port}/metrics").read().decode()
        run(PROGRAMS / "promtool", "check", "metrics", input=text)


def test_each_alert_fires_at_its_fault_and_only_a_hang_fails_the_probe(tmp_path):
    with contextlib.ExitStack() as running:
        valkey, full = (running.enter_context(contextlib.closing(Valkey())) for _ in range(2))
        query_with_no_target = running.enter_context(prometheus(tmp_path / "empty", {}))
        settings = {
            "NgramdOutOfMemory": {"memory_limit_bytes": 1 << 20},
            "NgramdSavesFailing": {"state_dir": str(tmp_path / "state"), "snapshot_interval_s": 1},
            "NgramdFleetBehind": {"fleet": valkey.url},
            "NgramdFleetFailing": {"fleet": full.url},
        }
        alerts = set(ALERTS) - {"NgramdNotScraped"}
        daemons = {alert: start(running, **settings.get(alert, {})) for alert in alerts}
        ports = {alert: daemon.metrics_port for alert, daemon in daemons.items()}
        query = running.enter_context(prometheus(tmp_path, ports))
        name = {alert.removeprefix("Ngramd"): daemon.name for alert, daemon in daemons.items()}

        stop_daemon(name["Down"])
        freeze(supervisor := read_status(name["Unhealthy"]).pid)
        running.callback(thaw, supervisor)
        keep_stepping(running, name["SlowsEngine"], wait_s=100)
        keep_stepping(running, name["DraftsLate"], deadline_ms=0.001)
        keep_stepping(running, name["Overloaded"], deadline_ms=4, batch=8000)
        keep_stepping(running, name["OutOfMemory"], prompt_len=500_000)
        resource.prlimit(read_status(name["SavesFailing"]).pid, resource.RLIMIT_FSIZE, (1, 1))
        keep_stepping(running, name["SavesFailing"])
        with pytest.raises(DaemonError):
            forget_namespace(name["SavesFailing"], "shop")
        valkey.close()
        with redis.Redis("127.0.0.1", full.port) as client:
            client.set("filler", bytes(4 << 20))
            client.config_set("maxmemory", 4 << 20)
        keep_stepping(running, name["FleetFailing"])
        list_targets(tmp_path, {key: port for key, port in ports.items() if key != "NgramdGone"})
        stop_daemon(name["Restarted"])
        start(running, metrics_port=ports["NgramdRestarted"])
        for _ in range(4):
            replace_worker(name["WorkersRestarting"], worker_pids(name["WorkersRestarting"])[0])
            time.sleep(1)

        def not_fired():
            fired = [
                one["metric"] for one in query('count_over_time(ALERTS{alertstate="firing"}[1h])')
            ]
            return alerts - {
                one["instance"] for one in fired if one["alertname"] == one["instance"]
            }

        with contextlib.suppress(AssertionError):
            wait_until(lambda: time.sleep(0.5) or not not_fired(), 120)
        assert not_fired() == set()
        assert "maxmemory" in wait_until(lambda: read_status(name["FleetFailing"]).fleet.problem)
        wait_until(
            lambda: query_with_no_target(
                'ALERTS{alertname="NgramdNotScraped", alertstate="firing"}'
            )
        )
        del ports["NgramdDown"]
        assert [alert for alert, port in ports.items() if not is_live(port)] == ["NgramdUnhealthy"]
