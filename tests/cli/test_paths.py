"""Paths that cannot be used, and commands that are ended half way."""

import signal
import subprocess

import pytest

from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import MAILBOX_LOCK_BYTE
from tests.support.processes import NGRAMD, ROOT, kill, ngramd, wait_until

DEMO_TRACE = ROOT / "cli" / "demo_trace.jsonl"


@pytest.mark.parametrize(
    "command",
    [
        ["start", "--state-dir"],
        ["corpus", "export"],
        ["corpus", "import"],
        ["replay", DEMO_TRACE, "--report"],
    ],
    ids=lambda command: command[-1],
)
def test_an_empty_path_is_refused_and_nothing_is_written(name, tmp_path, command):
    result = ngramd(*command, "", "--name", name, cwd=tmp_path, check=False, timeout_s=60)
    assert (result.returncode, "the path is empty" in result.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing/out", "No such file or directory"),
        ("file/out", "Not a directory"),
        ("loop/out", "Too many levels of symbolic links"),
        ("x" * 300, "File name too long"),
        ("/proc/out", "No such file or directory"),
    ],
    ids=lambda value: value[:12],
)
def test_an_export_to_a_bad_path_names_the_cause(daemon, tmp_path, path, cause):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    result = ngramd("corpus", "export", path, "--name", daemon.name, cwd=tmp_path, check=False)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, path in line, cause in line) == (1, True, True)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_report_to_a_name_that_is_too_long_names_the_cause():
    result = ngramd("replay", DEMO_TRACE, "--report", "x" * 300, check=False)
    assert "File name too long" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_an_export_that_is_ended_leaves_only_the_earlier_file(daemon, tmp_path, number):
    (tmp_path / "out").write_text("earlier")
    rival = Segment.attach(daemon.name)
    assert rival.locks.try_lock(MAILBOX_LOCK_BYTE)  # So the export has to wait.
    export = [*NGRAMD, "corpus", "export", tmp_path / "out", "--name", daemon.name]
    with subprocess.Popen(["env", "--default-signal", *export]) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("*.partial")))
            kill(process.pid, number)
            assert process.wait(30) != 0
        finally:
            rival.close()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
