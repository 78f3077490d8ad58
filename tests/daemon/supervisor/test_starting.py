"""A start may be slow, and the supervisor's loop runs through it."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest

from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.control import find_problems, read_status, stop_daemon
from ngramd.shm.admin.launch import await_ready, spawn, terminate
from ngramd.shm.segment import mapping
from tests.support.processes import (
    SCRIPT,
    kill,
    other_child,
    replace_worker,
    segments,
    wait_until,
    worker_pids,
)

SILENCE_S = 2
SLOW_START = f"""
import sys, time
from ngramd.daemon.__main__ import DaemonConfig, main
from ngramd.daemon.supervisor import supervisor
compile_loop = supervisor.compile_loop
def compile_slowly():
    stop = time.monotonic() + {2 * SILENCE_S}
    while time.monotonic() < stop:
        time.sleep(0.1 if sys.argv[2] == "busy host" else 60)
    return compile_loop()
supervisor.compile_loop = compile_slowly
main(DaemonConfig(sys.argv[1], 1))
"""


@pytest.fixture
def start_slowly(name, daemon, monkeypatch):
    def start(how):
        command = [*SCRIPT, SLOW_START, name, how]
        process = resources.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        resources.callback(process.kill)
        wait_until(lambda: segments(name) and psutil.Process(process.pid).num_threads() > 1)
        return process

    monkeypatch.setattr(mapping, "START_SILENCE_S_MAX", SILENCE_S)
    with contextlib.ExitStack() as resources:
        yield start


WAITS = {
    "launcher": await_ready,
    "client": lambda _process, name: Client.connect(name).close(),
}


@pytest.mark.parametrize("who", WAITS)
def test_a_start_that_makes_progress_is_waited_for_however_long_it_takes(name, start_slowly, who):
    WAITS[who](start_slowly("busy host"), name)
    assert read_status(name).ready


@pytest.mark.parametrize("who", WAITS)
def test_a_start_that_is_stuck_is_given_up_on(name, start_slowly, who):
    process = start_slowly("stuck")
    with pytest.raises(DaemonError, match=f"no progress in starting for {SILENCE_S} s"):
        WAITS[who](process, name)


@pytest.fixture
def loading(name, daemon, tmp_path):
    """Start a daemon whose snapshot is a pipe, so that the load never ends."""
    os.mkfifo(tmp_path / "corpus.snapshot")
    process = spawn(DaemonConfig(name, 1, state_dir=str(tmp_path)))
    supervisor = psutil.Process(process.pid)

    def is_loading():
        with contextlib.suppress(DaemonError):
            return read_status(name).workers[0].pid and len(supervisor.children()) == 2

    wait_until(is_loading)
    yield process
    terminate(process, name)
    process.stdout.close()


def test_while_a_snapshot_loads_a_worker_is_replaced_and_a_stop_is_answered(
    name, loading, tmp_path
):
    (first,) = worker_pids(name)
    replace_worker(name, first)
    assert find_problems(name) == ["it is still starting"]
    stop_daemon(name)
    assert loading.wait() == 0
    assert (tmp_path / "corpus.snapshot").is_fifo()  # Nothing was saved over it.


def test_a_load_that_is_killed_ends_the_start_and_harms_no_snapshot(name, loading, tmp_path):
    kill(other_child(name), signal.SIGKILL)
    with pytest.raises(DaemonError, match=r"signal 9.*not loaded, and is unharmed"):
        await_ready(loading, name)
    assert loading.wait() == 1
    assert (tmp_path / "corpus.snapshot").is_fifo()
