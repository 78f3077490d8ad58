"""Starting, inspecting and stopping daemons, as an operator does."""

import importlib.metadata
import json
import signal
import subprocess
import sys

import pytest

from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.limits import WORKERS_MAX
from ngramd.shm.segment.file import path_of
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import Geometry
from tests.support.corpus import add, held
from tests.support.processes import (
    NGRAMD,
    freeze,
    has_ended,
    kill,
    kill_group,
    ngramd,
    run,
    segments,
    wait_until,
)
from tests.support.traffic import Traffic, check_it_drafts


def all_pids(name):
    status = read_status(name)
    return [status.pid, *(worker.pid for worker in status.workers)]


def test_start_detached_then_status_then_stop(name, new_interpreters):
    started = ngramd("start", "--name", name, "--workers", 8, "--detach")
    try:
        status = json.loads(ngramd("status", "--name", name, "--json").stdout)
        pids = [status["pid"], *(worker["pid"] for worker in status["workers"])]
        assert len(set(pids)) == 9
        assert not any(map(has_ended, pids))
        assert f"ready: pid {pids[0]}" in started.stdout
        assert path_of(name).stat().st_mode & 0o777 == 0o600
        check_it_drafts(name)
        freeze(pids[1])
        assert str(pids[8]) in ngramd("status", "--name", name, check=False).stdout
    finally:
        ngramd("stop", "--name", name)
    assert all(map(has_ended, pids))
    assert segments(name) == set()


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_foreground_daemon_stops_cleanly_on_a_signal_to_its_group(name, stop_signal):
    command = [*NGRAMD, "start", "--name", name, "--workers", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        assert "is ready" in process.stdout.readline()
        pids = all_pids(name)
        kill_group(process.pid, stop_signal)
        output, log = process.communicate(timeout=30)
    assert len(log.splitlines()) == 2, log
    started, stopped = log.splitlines()
    assert started.endswith(f"started: pid {process.pid}, 2 worker(s)")
    assert stopped.endswith("stopped")
    assert output == ""
    assert process.returncode == 0
    assert all(map(has_ended, pids))
    assert segments(name) == set()


def test_workers_that_end_of_the_stop_signal_are_not_taken_for_crashed(name):
    program = f"""
import os, signal
from ngramd.daemon.__main__ import DaemonConfig, Supervisor, main
poll = Supervisor._poll
def signal_and_poll(self):
    if self._segment.control.header.ready:  # It has just found no reason to stop.
        os.killpg(0, signal.SIGTERM)
        os.waitid(os.P_PID, self._children[0].pid, os.WEXITED | os.WNOWAIT)
    poll(self)
Supervisor._poll = signal_and_poll
main(DaemonConfig({name!r}, 1))
"""
    log = run(sys.executable, "-c", program, start_new_session=True).stderr
    assert [line.split(": ")[1] for line in log.splitlines()] == ["started", "stopped"]


@pytest.mark.parametrize("flags", [[], ["--detach"]])
def test_a_second_daemon_of_one_name_is_refused_and_harms_nothing(name, start_daemon, flags):
    start_daemon(1)
    refused = ngramd("start", "--name", name, *flags, check=False)
    assert refused.returncode == 1
    assert "already running" in refused.stderr
    check_it_drafts(name)


@pytest.mark.parametrize("command", ["status", "stop"])
def test_a_killed_daemon_is_reported_as_not_running(name, start_daemon, command):
    supervisor = start_daemon(1)
    supervisor.kill()
    supervisor.wait()
    result = ngramd(command, "--name", name, check=False)
    assert result.returncode == 1
    assert f"no daemon named '{name}' is running" in result.stderr
    assert bool(segments(name)) == (command == "status")


def test_a_worker_that_cannot_boot_ends_the_daemon_with_a_reason(name):
    program = f"""
from ngramd.cli.main import main
from ngramd.daemon.supervisor import children
def fail(*arguments):
    raise MemoryError("no room for the state")
children.assign = fail
main(["start", "--name", {name!r}])
"""
    result = run(sys.executable, "-c", program, check=False)
    assert result.returncode == 1
    assert "no room for the state" in result.stderr
    assert "cannot boot" in result.stderr
    assert result.stdout == ""
    assert segments(name) == set()


def test_a_daemon_of_another_wire_version_is_refused_but_can_be_stopped(name, start_daemon):
    supervisor = start_daemon(1)
    Segment.attach(name).control.header.wire_version += 1
    with pytest.raises(DaemonError, match="wire version"):
        Client.connect(name)
    ngramd("stop", "--name", name)
    assert supervisor.wait() == 0


def test_a_client_says_why_it_cannot_move_to_a_daemon_of_another_release(
    name, start_daemon, caplog
):
    first = start_daemon(1)
    with Client.connect(name) as client:
        request = client.open([1])
        first.terminate()
        first.wait()
        start_daemon(1)
        Segment.attach(name).control.header.wire_version += 1
        assert client.propose([request], [[1]], 1).tolist() == [[]]
    assert "Install one ngramd release for both" in caplog.text


def test_no_segment_exceeds_16_mebibytes():
    sizes = [Geometry.for_workers(workers).segment_bytes for workers in range(1, WORKERS_MAX + 1)]
    assert max(sizes) <= 16 << 20


def test_a_daemon_imports_nothing_from_its_working_folder(checkout_at_the_root):
    with PrivateDaemon(1) as daemon:
        check_it_drafts(daemon.name)


KILL_TREE = "[p.kill() for p in (*psutil.Process().children(recursive=True), psutil.Process())]"


@pytest.mark.parametrize(
    "ending", ["os.kill(os.getpid(), 9)", "os.killpg(0, 9)", "sys.exit()", KILL_TREE]
)
def test_a_private_daemon_ends_with_its_owner_and_not_with_its_thread(ending):
    program = f"""
import concurrent.futures, os, psutil, sys
from ngramd.shm.admin.private_daemon import PrivateDaemon
with concurrent.futures.ThreadPoolExecutor() as pool:
    daemon = pool.submit(PrivateDaemon).result()
print(daemon.name, flush=True)
input()
{ending}
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as owner:
        name = owner.stdout.readline().strip()
        check_it_drafts(name)
        pids = all_pids(name)
        owner.communicate("\n")
    wait_until(lambda: all(map(has_ended, pids)) and not segments(name))


def test_a_private_daemon_that_dies_is_replaced(drafter):
    with PrivateDaemon(1) as daemon, Client.connect(daemon.name) as client:
        traffic = Traffic(client, seed=0, open_requests=5, prompt_lens=[100], drafter=drafter)
        wait_until(traffic.step_is_whole)
        first_pids = all_pids(daemon.name)
        kill(first_pids[0])
        wait_until(lambda: all(map(has_ended, first_pids)))
        wait_until(traffic.step_is_whole, timeout_s=200)
        second_pids = all_pids(daemon.name)
    wait_until(lambda: all(map(has_ended, second_pids)))
    assert segments(daemon.name) == set()


def test_twenty_hard_kills_leave_shared_memory_no_larger(shm_dir, name, start_daemon, capfd):
    def bytes_in_use():
        return sum(path.stat().st_blocks * 512 for path in shm_dir.iterdir())

    for _ in range(20):
        supervisor = start_daemon(2)
        pids = all_pids(name)
        assert 0 < bytes_in_use() < 2 * read_status(name).segment_bytes
        supervisor.kill()
        supervisor.wait()
    wait_until(lambda: all(map(has_ended, pids)))
    start_daemon(2)
    ngramd("stop", "--name", name)
    assert segments(name) == set()
    # And nothing else, such as a resource tracker's warning.
    events = [line.split(": ")[1] for line in capfd.readouterr().err.splitlines()]
    assert events == ["started"] * 21 + ["stopped"]


def test_code_is_compiled_with_nowhere_to_keep_a_cache():
    nowhere = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": "", "HOME": "/dev/null"}
    program = "from ngramd.shm.client.drafts import Drafts; print(Drafts(bytearray(8)).tolist())"
    assert run(sys.executable, "-c", program, env=nowhere).stdout == "[]\n"


def test_version():
    assert ngramd("--version").stdout == f"ngramd {importlib.metadata.version('ngramd')}\n"


def test_a_private_daemon_keeps_its_corpus_in_a_state_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for expected in ([], [("a", [1, 2])]):
        with PrivateDaemon(1, state_dir="state", corpus_bytes=1 << 20, retention_s=999) as daemon:
            assert held(daemon.name) == expected
            add(daemon.name, ("a", [1, 2]))
    for name, value in {"corpus_bytes": 1, "retention_s": 0, "state_dir": "", "fleet": 1}.items():
        with pytest.raises((TypeError, ValueError), match=name):
            PrivateDaemon(**{name: value})
