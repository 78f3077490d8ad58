"""What is forgotten or expired leaves a fleet's every host and its log, and no more than that."""

import contextlib
import socket
import socketserver
import threading
import time

import pytest
import redis

from benchmarks.support.fleet_servers import Valkey
from ngramd.shm import DaemonError
from ngramd.shm.admin.control import find_problems, read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from tests.fleet.hosts import SECRET, await_problem, await_responses, entries, whole_log
from tests.support.corpus import add, count_traces, files_of, held, load, shared_memory_of
from tests.support.disks import mounted_disk
from tests.support.memory import remembers
from tests.support.processes import freeze, kill, other_child, thaw, wait_until


def test_a_log_that_is_forgotten_and_pinned_again_reaches_a_host_that_was_down(
    host, valkey, tmp_path
):
    first, second = host(valkey.url), host(valkey.url, state_dir=str(tmp_path))
    load(first, pins := [("base", SECRET), ("base", [1, 2, 3])], pin=True)
    await_responses([second], pins)
    stop_daemon(second)
    forget_namespace(first, "base")
    load(first, pins, pin=True, restore=True)
    wait_until(lambda: entries(valkey, "pins"))
    second = host(valkey.url, state_dir=str(tmp_path))
    await_responses([first, second], pins)
    assert read_status(second).corpus.pinned_bytes > 0


def test_once_a_forget_has_returned_neither_the_log_nor_the_hosts_memory_has_it(host, valkey):
    first = host(valkey.url)
    load(first, [(f"user {number}", [number]) for number in range(3000)])  # Many pages.
    add(first, ("acme", SECRET))
    load(first, [("acme/base", SECRET[:100])], pin=True)
    wait_until(lambda: entries(valkey, "pins"))
    second = host(valkey.url)
    assert count_traces(whole_log(valkey), SECRET) == len(SECRET)
    forget_namespace(first, "acme", recursive=True)
    assert count_traces(whole_log(valkey), SECRET) == 0
    assert not remembers(first, SECRET)
    wait_until(lambda: not remembers(second, SECRET))
    add(first, ("after", [1]))
    wait_until(lambda: ("after", [1]) in held(second))
    assert read_status(first).fleet.sent_tokens < 3000 + 3 * len(SECRET)  # None was sent again.


def test_other_hosts_finish_the_forget_of_one_that_died(host, valkey):
    add(host(valkey.url), ("acme", SECRET))
    wait_until(lambda: entries(valkey, "responses"))
    line = f'{{"name": "acme", "is_recursive": false, "until_ms": {time.time_ns() // 10**6}}}'
    valkey.client.xadd("ngramd:{default}:forgets", {"data": line})
    wait_until(lambda: count_traces(whole_log(valkey), SECRET) == 0)


def test_a_host_with_a_full_disk_stops_drafting_from_it_and_is_unhealthy(host, valkey, tmp_path):
    with mounted_disk(tmp_path / "disk") as disk:
        first, second = host(valkey.url), host(valkey.url, state_dir=str(disk.state_dir))
        load(second, [("acme", SECRET)])
        await_responses([first], [("acme", SECRET)])
        disk.fill()
        forget_namespace(first, "acme")
        wait_until(lambda: find_problems(second))
        assert count_traces(shared_memory_of(second), SECRET) == 0
        disk.repair()
        wait_until(lambda: not find_problems(second))
        assert count_traces(files_of(disk.state_dir), SECRET) == 0


def test_an_older_dump_brings_nothing_back(host, tmp_path):
    with contextlib.closing(Valkey("--dir", str(tmp_path))) as valkey:
        valkey.client = redis.Redis("127.0.0.1", valkey.port)
        first = host(valkey.url, retention_s=300)
        add(first, ("acme", SECRET[:150]))
        load(first, [("old", SECRET[150:])], age_s=294)
        wait_until(lambda: len(entries(valkey, "responses")) == 2)
        valkey.client.save()
        forget_namespace(first, "acme")
        valkey.close()
        await_problem(first)
        await_responses([first], [])  # So the other has expired in the outage.
        valkey.start()
        wait_until(lambda: not read_status(first).fleet.problem)
        wait_until(lambda: count_traces(whole_log(valkey), SECRET) == 0)
        assert any(b"acme" in entry for entry in entries(valkey, "forgets"))
        valkey.client.close()


def test_a_response_that_arrives_late_expires_before_those_ahead_of_it(host, valkey):
    first = host(valkey.url, retention_s=100)
    add(first, ("a", [1]))
    wait_until(lambda: entries(valkey, "responses"))
    load(first, [("a", SECRET)], age_s=95)
    wait_until(lambda: len(entries(valkey, "responses")) == 2)
    wait_until(lambda: count_traces(whole_log(valkey), SECRET) == 0)
    wait_until(lambda: not remembers(first, SECRET))
    assert len(entries(valkey, "responses")) == 1
    assert 0 < valkey.client.ttl("ngramd:{default}:responses") <= 100  # If every host stops.


def test_an_entry_from_both_sides_of_a_forget_keeps_its_later_part(host, valkey):
    first, second = host(valkey.url), host(valkey.url)
    freeze(member := other_child(second))
    add(second, ("acme", SECRET))
    forget_namespace(first, "acme")
    freeze(other_child(first))
    add(second, ("acme", [5]))
    thaw(member)  # It sends both together, before it has read the forget.
    await_responses([second], [("acme", [5])])
    wait_until(lambda: count_traces(whole_log(valkey), SECRET) == 0)
    kill(other_child(first))
    await_responses([first], [("acme", [5])])


def test_lost_pins_are_given_back(host, valkey):
    load(host(valkey.url), [("base", [1, 2, 3])], pin=True)
    wait_until(lambda: entries(valkey, "pins"))
    valkey.client.delete("ngramd:{default}:pins")
    wait_until(lambda: entries(valkey, "pins"))
    await_responses([host(valkey.url)], [("base", [1, 2, 3])])


def test_a_full_server_stays_a_problem_and_fails_a_forget(host, valkey):
    first = host(valkey.url)
    valkey.client.config_set("maxmemory", 1)
    add(first, ("a", [1]))
    assert "maxmemory" in await_problem(first)
    wait_until(lambda: read_status(first).fleet.lag_s > 3)
    with pytest.raises(DaemonError, match=r"has not taken this yet .*maxmemory"):
        forget_namespace(first, "b")
    valkey.client.config_set("maxmemory", 0)
    wait_until(lambda: entries(valkey, "responses") and len(entries(valkey, "forgets")) == 2)


class Forwarder(socketserver.BaseRequestHandler):
    """An endpoint, as a managed service has. It sends each new connection to the primary."""

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.primary.port)) as upstream:
            back = threading.Thread(target=self.copy, args=(upstream, self.request))
            back.start()
            self.copy(self.request, upstream)
            back.join()

    def copy(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def test_a_host_leaves_a_primary_that_has_been_demoted(host, tmp_path):
    with (
        contextlib.closing(Valkey("--dir", str(tmp_path))) as valkey,  # A replica saves a dump.
        contextlib.closing(Valkey("--dir", str(tmp_path))) as promoted,
        redis.Redis("127.0.0.1", valkey.port) as client,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forwarder) as endpoint,
    ):
        endpoint.primary, endpoint.daemon_threads = valkey, True
        threading.Thread(target=endpoint.serve_forever).start()
        try:
            first = host(f"redis://127.0.0.1:{endpoint.server_address[1]}")
            endpoint.primary = promoted
            client.replicaof("127.0.0.1", promoted.port)
            add(first, ("a", [1]))
            await_responses([host(promoted.url)], [("a", [1])])
        finally:
            endpoint.shutdown()
