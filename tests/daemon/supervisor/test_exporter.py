"""Who can reach the metrics, and what they see there."""

import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support.fleet_servers import free_port, leave_the_network
from ngramd.daemon.supervisor.metrics_host import resolve_metrics_host
from ngramd.shm import DaemonError
from ngramd.shm.admin.control import stop_daemon
from tests.support.corpus import add
from tests.support.processes import ngramd, scrape


def with_only_loopback(function):
    """Call the function where every interface is a loopback that nothing else can reach."""
    with ThreadPoolExecutor(1, initializer=leave_the_network) as thread:
        return thread.submit(function).result()


@pytest.mark.parametrize("host", ["0", "0.0", "0x0", "000.0.0.0", "::0", "0::", "::ffff:0.0.0.0"])
def test_every_interface_has_to_be_written_plainly(host):
    with pytest.raises(ValueError, match="is every interface"):
        resolve_metrics_host(host)


@pytest.mark.parametrize("host", ["", "0"])
def test_a_daemon_refuses_every_interface_by_accident(start_daemon, host):
    with pytest.raises(DaemonError, match=r"cannot serve metrics .* write 0\.0\.0\.0 or ::"):
        with_only_loopback(lambda: start_daemon(1, metrics_host=host, metrics_port=9400))


@pytest.mark.parametrize(
    ("flags", "is_shown"),
    [
        (["--metrics-host=localhost"], True),
        (["--metrics-host=0.0.0.0"], False),
        (["--metrics-host=0.0.0.0", "--namespace-metrics"], True),
    ],
)
def test_tenants_names_leave_the_host_only_when_asked_for(name, flags, is_shown):
    def start_and_scrape():
        quiet = "--detach", "--workers=1", "--log-file=/dev/null"
        ngramd("start", "--name", name, *quiet, "--metrics-port=9400", *flags)
        try:
            add(name, ("acme", [1, 2, 3]))
            return repr(scrape(9400))
        finally:
            stop_daemon(name)

    metrics = with_only_loopback(start_and_scrape)
    assert "ngramd_engine_steps" in metrics
    assert ("acme" in metrics) == is_shown


def test_the_start_time_is_given_and_dropped_connections_are_not_logged(start_daemon, capfd):
    before_s = int(time.time())
    start_daemon(1, metrics_port=(port := free_port()))
    for _ in range(10):
        with socket.create_connection(("127.0.0.1", port)) as scraper:
            scraper.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    (started,) = (one for one in scrape(port) if one.name == "ngramd_start_time_seconds")
    assert before_s <= started.samples[0].value <= time.time()
    assert "Traceback" not in capfd.readouterr().err
