"""Run ngramd's programs, and wait for what they do."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.launch import launch
from ngramd.shm.segment.file import find_folder, remove_if_dead

ROOT = Path(__file__).parents[2]
RUN_MARKER = "TEST_RUN_OF_NGRAMD"  # A variable that all of a run's processes inherit.
NGRAMD = [sys.executable, "-m", "ngramd.cli"]
SCRIPT = [sys.executable, "-X", "fork", "-c"]  # A fork, in which ngramd is already loaded.
IN_DEV_SHM = {"NGRAMD_SHM_DIR": ""}  # For a process that has a /dev/shm of its own.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
TORCHRUN_ON_LOOPBACK = [
    *("-m", "torch.distributed.run"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


def run(*command, env=None, check=True, timeout_s=200, **options):
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=timeout_s,
        check=False,
        **{"cwd": ROOT} | options,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def ngramd(*arguments, **options):
    return run(*NGRAMD, *arguments, **options)


def run_ranks(count, module, *arguments, env=None):
    launcher = [sys.executable, "-m", "tests.support.launcher", count]
    return run(*launcher, module, *arguments, env=LOOPBACK | {"OMP_NUM_THREADS": "1"} | (env or {}))


def wait_until(condition, timeout_s=30):
    """Return what was true, which a second look might no longer find."""
    start = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - start
        assert waited < timeout_s, f"not true after {timeout_s} s"
        time.sleep(max(0.01, waited / 100))  # Asking often would slow down what it waits for.
    return found


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def own_process(pid):
    """A status can hold 0, or a pid of another namespace. Neither may ever get a signal."""
    assert pid > 0, f"{pid} stands for a group of processes"
    process = psutil.Process(pid)
    if psutil.Process() not in process.parents():  # A detached daemon has the marker instead.
        marker = process.environ().get(RUN_MARKER)
        assert marker == os.environ.get(RUN_MARKER, ""), f"this run did not start {pid}"
    return process


def kill(pid, number=signal.SIGKILL):
    own_process(pid).send_signal(number)


def kill_group(leader, number):
    assert os.getpgid(own_process(leader).pid) == leader
    os.killpg(leader, number)  # noqa: TID251


def freeze(pid):
    kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def thaw(pid):
    kill(pid, signal.SIGCONT)


def worker_pids(name):
    """Once every worker runs."""

    def all_running():
        pids = [worker.pid for worker in read_status(name).workers]
        return all(pids) and pids

    return wait_until(all_running)


def replace_worker(name, pid):
    """Return once the status no longer offers it as the next to get a signal."""
    kill(pid)
    wait_until(lambda: pid not in worker_pids(name))


def other_child(name):
    """The supervisor's one child that is no worker, once earlier jobs have ended."""
    supervisor = psutil.Process(read_status(name).pid)

    def only_one():
        others = {child.pid for child in supervisor.children()} - set(worker_pids(name))
        return len(others) == 1 and others.pop()

    return wait_until(only_one)


def command_lines(pid):
    """Of a process and its descendants, but for those that end meanwhile."""
    family = {pid, *(one.pid for one in psutil.Process(pid).children(recursive=True))}
    return [one.info["cmdline"] for one in psutil.process_iter(["cmdline"]) if one.pid in family]


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        return list(text_string_to_metric_families(response.read().decode()))


def unique_name():
    return f"test-{secrets.token_hex(4)}"


def segments(name=""):
    return {path.name for path in find_folder().glob(f"ngramd-{name}*")}


def mapped_segments():
    """The names of the segments that this process has mapped."""
    paths = {Path(mapping.path) for mapping in psutil.Process().memory_maps()}
    return {path.name for path in paths if path.name.startswith("ngramd-")}


@contextlib.contextmanager
def mortal_daemon():
    """Yield the name of a daemon that stays dead once it is killed, unlike a private one."""
    name = unique_name()
    supervisor = launch(DaemonConfig(name, 1, corpus_bytes=32 << 20, owner_pid=os.getpid()))
    try:
        yield name
    finally:
        supervisor.terminate()
        supervisor.wait()
        wait_until(lambda: remove_if_dead(name))
