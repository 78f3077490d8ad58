"""The daemon's flags, variables and defaults."""

import json
import os
import socket
import subprocess

import click
import psutil
import pytest

from benchmarks.support.fleet_servers import free_port
from ngramd.cli.commands.parameters import parse_cpus, parse_size
from ngramd.cli.main import main
from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.control import read_status, stop_daemon
from ngramd.shm.admin.host import check_memory, default_memory_limit_bytes, default_workers
from ngramd.shm.segment.mapping import Segment
from tests.support.processes import NGRAMD, ROOT, ngramd, run, segments, wait_until, worker_pids


def test_every_option_has_a_variable():
    commands = [main.get_command(None, name) for name in main.list_commands(None)]
    options = [
        option
        for command in [*commands, *main.get_command(None, "corpus").commands.values()]
        for option in command.params
        if isinstance(option, click.Option)
    ]
    # In `replay` and `tune`, a variable for --namespace could pool deployments by accident.
    assert [option.name for option in options if not option.envvar] == ["namespace"] * 2
    assert {"NGRAMD_MEMORY_LIMIT", "NGRAMD_K", "NGRAMD_JSON"} < {o.envvar for o in options}


@pytest.mark.parametrize("command", ["status", "stop"])
def test_status_and_stop_import_no_slow_library(name, start_daemon, command):
    start_daemon(1)
    result = ngramd(command, "--name", name, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "ngramd.shm.admin.status" in imported
    assert not imported & {"numpy", "numba", "torch"}


def test_variables_stand_for_flags_and_cpus_pins_every_worker(name):
    cpu = max(os.sched_getaffinity(0))
    variables = {
        "NGRAMD_NAME": name,
        "NGRAMD_WORKERS": "3",
        "NGRAMD_CPUS": str(cpu),
        "NGRAMD_MEMORY_LIMIT": "1.5GiB",
        "NGRAMD_DETACH": "1",
        "NGRAMD_JSON": "true",
    }
    ngramd("start", env=variables)
    try:
        trace = ROOT / "cli" / "demo_trace.jsonl"
        replayed = ngramd("replay", trace, "--drafter=suffix", "--namespace=a", env=variables)
        status = json.loads(ngramd("status", env=variables).stdout)
        assert status["hits"] == json.loads(replayed.stdout)["drafts"]
        assert status["memory_limit_bytes"] == 3 << 29
        assert [os.sched_getaffinity(worker["pid"]) for worker in status["workers"]] == [{cpu}] * 3
    finally:
        ngramd("stop", env=variables)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--cpus=9999", "cannot run on CPU 9999"),
        ("--cpus=3-1", "not a list of CPUs"),
        ("--memory-limit=lots", "not a size"),
        ("--memory-limit=512", "not from 1MiB"),
        ("--group=no-such-group", "no group"),
        ("--workers=65", "--workers"),
        ("--metrics-host=", "the address is empty"),
        ("--metrics-host= \t", "the address is empty"),
        ("--log-file=", "the path is empty"),
        ("--log-file=/no/such/folder/log", "No such file"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_nothing(name, flag, cause):
    result = ngramd("start", "--name", name, flag, check=False)
    assert result.returncode != 0
    assert cause in result.stderr
    assert segments(name) == set()


def test_an_empty_variable_is_no_address_for_the_metrics(name):
    variables = {"NGRAMD_METRICS_HOST": "", "NGRAMD_METRICS_PORT": str(free_port())}
    result = ngramd("start", "--name", name, env=variables, check=False, timeout_s=30)
    assert "NGRAMD_METRICS_HOST is empty" in result.stderr
    assert (result.returncode, segments(name)) == (2, set())


def test_sizes_and_cpu_lists_are_read_as_people_write_them():
    assert [parse_size(text) for text in ("256MiB", "256Mi", "268435456")] == [1 << 28] * 3
    assert [parse_size(text) for text in ("4GB", "4 gb", "4G")] == [4 * 10**9] * 3
    assert parse_cpus("8, 0-2,2") == [0, 1, 2, 8]


def write_cgroups(root, membership, files):
    contents = {f"sys/fs/cgroup/{path}": text for path, text in files.items()}
    for path, text in (contents | {"proc/self/cgroup": membership}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text + "\n")


@pytest.mark.parametrize(
    ("membership", "files", "workers", "memory_mib"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, 6, None),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/memory.max": "104857600"}, 2, 50),
        ("0::/", {"cpu.max": "5000 100000"}, 1, None),
        (
            "2:cpu,cpuacct:/pod\n1:memory:/pod",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/pod/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/pod/cpu.cfs_period_us": "100000",
                "memory/pod/memory.limit_in_bytes": "209715200",
            },
            2,
            100,
        ),
    ],
)
def test_defaults_follow_the_cgroup(tmp_path, membership, files, workers, memory_mib):
    unlimited = default_memory_limit_bytes(0, tmp_path)
    write_cgroups(tmp_path, membership, files)
    assert default_workers(list(range(6)), tmp_path) == workers
    assert default_memory_limit_bytes(0, tmp_path) == (
        memory_mib << 20 if memory_mib else unlimited
    )


def test_the_default_memory_limit_leaves_room_for_the_corpus(tmp_path):
    write_cgroups(tmp_path, "0::/", {"memory.max": str(2 << 30)})
    assert default_memory_limit_bytes(1536 << 20, tmp_path) == 256 << 20
    check_memory(1792 << 20, tmp_path)
    with pytest.raises(DaemonError, match=r"1793 MiB .* the cgroup's memory limit of 2048 MiB"):
        check_memory(1793 << 20, tmp_path)


def test_a_start_allows_for_its_corpus_or_refuses_it(name, tmp_path):
    write_cgroups(
        tmp_path, "", {"memory.max": str(1 << 30), "memory/memory.limit_in_bytes": str(1 << 30)}
    )
    mount = f'mount --bind {tmp_path}/sys/fs/cgroup /sys/fs/cgroup && exec "$@"'
    in_cgroup = "unshare", "--mount", "sh", "-c", mount, "-"
    start = *in_cgroup, *NGRAMD, "start", "--name", name, "--detach"
    refused = run(*start, "--corpus-size=1GiB", "--log-file", tmp_path / "log", check=False)
    assert "a corpus of 1024 MiB" in refused.stderr
    assert (refused.returncode, segments(name)) == (1, set())
    run(*start, "--corpus-size=512MiB", "--workers=1", "--log-file", tmp_path / "log")
    try:
        assert read_status(name).memory_limit_bytes == 256 << 20
    finally:
        stop_daemon(name)


def test_the_default_worker_count_follows_the_affinity_mask_and_systemd_is_told(name, tmp_path):
    cpu = str(min(os.sched_getaffinity(0)))
    command = ["taskset", "-c", cpu, *NGRAMD, "start", "--name", name]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(200)
        environment = os.environ | {"NOTIFY_SOCKET": systemd.getsockname()}
        with subprocess.Popen(command, env=environment) as daemon:
            try:
                assert systemd.recv(100) == b"READY=1"
                status = json.loads(ngramd("status", "--name", name, "--json").stdout)
            finally:
                daemon.terminate()
    assert (len(status["workers"]), daemon.returncode) == (1, 0)


def test_a_polling_worker_stays_awake_only_while_it_has_requests(start_daemon, name, request):
    start_daemon(1, busy_poll=True)
    # On its client's CPU it would have to sleep.
    psutil.Process(worker_pids(name)[0]).cpu_affinity(request.getfixturevalue("two_cpus")[1:])
    worker = Segment.attach(name).control.workers[0]
    with Client.connect(name, None) as client:
        handle = client.open([1, 2, 3])
        client.propose([handle], [[]], 1)
        sleeps, beats = worker.doorbell.sleeps, worker.counters.heartbeat
        wait_until(lambda: worker.counters.heartbeat > beats + 100)
        assert worker.doorbell.sleeps == sleeps
        client.finish(handle)
        wait_until(lambda: worker.doorbell.sleeps & 1)
