"""Where a daemon logs, who can read it, and what rotation and a full disk do to it."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ngramd.shm.admin.control import find_problems, read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from ngramd.shm.admin.log_file import DEFAULT_LOG_BYTES_MAX, open_default_log_file, open_log_file
from tests.support.processes import NGRAMD, ngramd, replace_worker, run, wait_until, worker_pids


def mode_of(path):
    return path.stat().st_mode & 0o777


@contextlib.contextmanager
def detached(name, *flags, env=None, command=NGRAMD):
    """Yield the log's path, as the start prints it."""
    started = run(*command, "start", "--name", name, "--detach", "--workers=1", *flags, env=env)
    try:
        yield Path(re.search(r", log (.*)", started.stdout)[1])
    finally:
        stop_daemon(name)


def test_a_detached_daemon_keeps_a_private_log_of_bounded_size(name, tmp_path):
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")  # Or it compiles anew.
    home = {"HOME": str(tmp_path), "XDG_STATE_HOME": "", "XDG_CACHE_HOME": cache}
    with detached(name, env=home) as path:
        assert path.parent == tmp_path / ".local/state/ngramd"
        forget_namespace(name, "first")
        assert re.search(r"started: .*\n.*audit: .*first", path.read_text())
        os.truncate(path, DEFAULT_LOG_BYTES_MAX)
        forget_namespace(name, "second")
        assert re.fullmatch(r".*audit: .*second.*\n", path.read_text())
        older = Path(f"{path}.1")
        assert older.stat().st_size == DEFAULT_LOG_BYTES_MAX
        assert [mode_of(one) for one in (path.parent, path, older)] == [0o700, 0o600, 0o600]
    wait_until(lambda: path.read_text().endswith("stopped\n"))


@pytest.mark.parametrize("home", ["/no/such/home", "/dev/null", "another user's"])
def test_with_no_home_the_log_goes_to_a_temporary_folder_of_its_user(tmp_path, monkeypatch, home):
    if home == "another user's":
        (home := tmp_path / "home").mkdir()
        os.chown(home, 54321, 54321)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path, descriptor = open_default_log_file("a")
    os.close(descriptor)
    assert (path.parent, mode_of(path)) == (tmp_path / f"ngramd-{os.geteuid()}", 0o600)
    os.chown(path.parent, 54321, 54321)
    assert open_default_log_file("a") is None
    path.parent.rename(tmp_path / "elsewhere")
    os.chown(tmp_path / "elsewhere", os.geteuid(), -1)
    path.parent.symlink_to(tmp_path / "elsewhere")
    assert open_default_log_file("a") is None


def test_a_daemon_with_nowhere_to_log_says_so_and_runs(name, tmp_path):
    (tmp_path / f"ngramd-{os.geteuid()}").touch()
    nowhere = {"XDG_STATE_HOME": "/dev/null", "TMPDIR": str(tmp_path)}
    started = ngramd("start", "--name", name, "--detach", "--workers=1", env=nowhere)
    stop_daemon(name)
    assert "there is no log" in started.stderr


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o640, 0o640)])
def test_an_existing_log_is_closed_to_everyone_but_its_group(tmp_path, before, after):
    (path := tmp_path / "log").write_text("kept")
    path.chmod(before)
    os.close(open_log_file(path))
    assert (mode_of(path), path.read_text()) == (after, "kept")


@pytest.mark.parametrize("flags", [[], ["--detach"]])
def test_each_process_follows_a_log_that_is_moved_or_truncated(name, tmp_path, flags):
    path = tmp_path / "log"
    command = [*NGRAMD, "start", "--name", name, "--workers=1", "--log-file=log", *flags]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as start:
        assert start.stdout.readline().endswith(f"log {path}\n")
        try:
            moved = path.rename(tmp_path / "log.1")
            forget_namespace(name, "first")  # A job's process logs this.
            replace_worker(name, worker_pids(name)[0])
            wait_until(lambda: "is back" in path.read_text())
            assert "first" in path.read_text()
            assert len(moved.read_text().splitlines()) == 1
            assert mode_of(path) == mode_of(moved) == 0o600
            os.truncate(path, 0)
            forget_namespace(name, "second")
            assert re.fullmatch(r"\d.*audit: .*second.*\n", path.read_text())
        finally:
            stop_daemon(name)


def test_processes_that_rotate_one_log_at_once_lose_no_line(tmp_path):
    program = """
import os, sys
from ngramd.daemon.supervisor.log_output import DaemonConfig, events, log_to, open_log_file
config = DaemonConfig("a", 1, log_file=sys.argv[1], log_bytes_max=100_000)
log_to(open_log_file(sys.argv[1]), config)
first, second = os.fork(), os.fork()
for number in range(1000):
    events.info("line %d", number)
"""
    run(sys.executable, "-c", program, tmp_path / "log")
    counts = [len(path.read_text().splitlines()) for path in tmp_path.iterdir()]
    assert (len(counts), sum(counts)) == (2, 4000)


def test_a_full_disk_stops_no_daemon_and_the_log_says_what_it_lost(name, tmp_path):
    fill = f"mount -t tmpfs -o size=8k tmpfs {tmp_path} && fallocate -l 8k {tmp_path}/filler"
    command = ["unshare", "--mount", "sh", "-c", f'{fill} && exec "$@"', "-", *NGRAMD]
    with detached(name, env={"XDG_STATE_HOME": str(tmp_path)}, command=command) as path:
        forget_namespace(name, "a")
        assert find_problems(name) == []
        root = Path(f"/proc/{read_status(name).pid}/root")
        path = root / path.relative_to("/")
        assert path.read_text() == ""
        (path.parents[1] / "filler").unlink()
        replace_worker(name, worker_pids(name)[0])
        wait_until(lambda: "is back" in path.read_text())
        assert path.read_text().count("(1 line(s) could not be written)") == 1


def test_a_child_that_keeps_ending_neither_floods_the_log_nor_hides_another(name, tmp_path):
    with detached(name, "--workers=2", "--log-file", tmp_path / "log") as path:
        for worker in (*[0] * 8, 1):
            replace_worker(name, worker_pids(name)[worker])
            wait_until(lambda: not find_problems(name))
    assert re.findall(r"worker (\d) ended", path.read_text()) == [*"000001"]


@pytest.mark.parametrize("entry", ["foreground", "background"])
def test_the_reason_for_an_exit_is_logged_after_repeats_and_a_failed_save(name, tmp_path, entry):
    path = tmp_path / "log"
    program = f"""
import os
from ngramd.cli.main import main as foreground
from ngramd.daemon.__main__ import DaemonConfig, DaemonError, Supervisor, main as background
from ngramd.daemon.supervisor.corpus_jobs import CorpusJobs
from ngramd.shm.log import logger
def fail(_self):
    for _ in range(10):
        logger.error("%s", "the fault")
    raise DaemonError("the fault")
def fail_to_save(_self):
    raise DaemonError("the save failed")
Supervisor._poll, CorpusJobs.stop = fail, fail_to_save
if {entry!r} == "foreground":
    foreground(["start", "--name", {name!r}, "--workers=1", "--log-file", {str(path)!r}])
raise SystemExit(background(DaemonConfig({name!r}, 1, log_file={str(path)!r})))
"""
    assert run(sys.executable, "-c", program, check=False).returncode == 1
    lines = [line.split("]: ")[1] for line in path.read_text().splitlines()]
    assert lines[-7:] == [*["the fault"] * 5, "the save failed", "exiting: the fault"]
