"""Other users and other namespaces. All of these need root, to set the scene."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.control import is_usable, read_status
from ngramd.shm.native.compiler import _SOURCE_DIGEST
from ngramd.shm.segment.file import path_of
from tests.support.processes import IN_DEV_SHM, NGRAMD, ngramd, run, segments, wait_until
from tests.support.traffic import check_it_drafts

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

ALICE, BOB, TEAM = 54321, 54322, 54400  # None of them is in /etc/passwd or /etc/group.


def as_user(uid, group=None):
    """A user with no home, who may read any file (Python may be root's) and write none."""
    may_read = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    groups = f"--groups={group}" if group else "--clear-groups"
    homeless = ["env", "-u", "HOME", "-u", "XDG_CACHE_HOME", "-u", "NUMBA_CACHE_DIR"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", groups, *may_read, *homeless]


def try_to_attach(name, user):
    program = (
        f"from ngramd.shm.segment.mapping import Segment; Segment.attach({name!r}).check_trust()"
    )
    return run(*user, sys.executable, "-c", program, check=False).stderr


@pytest.fixture(params=["a copy of ours", pytest.param("none", marks=pytest.mark.long)])
def compile_cache(request, daemon):
    """Yield the variable for a cache that ALICE may write. With none, her daemon compiles."""
    with tempfile.TemporaryDirectory() as folder:
        ours = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ngramd")
        shutil.copytree(ours / _SOURCE_DIGEST, Path(folder, "ngramd", _SOURCE_DIGEST))
        run("chown", "-R", ALICE, folder)
        yield [] if request.param == "none" else [f"XDG_CACHE_HOME={folder}"]


def test_a_user_with_no_home_runs_a_daemon_that_only_its_group_trusts(name, compile_cache):
    alice = [*as_user(ALICE, TEAM), *compile_cache]
    run(*alice, *NGRAMD, "start", "--name", name, "--detach", "--workers=1", f"--group={TEAM}")
    try:
        file = path_of(name).stat()
        assert (file.st_uid, file.st_gid, file.st_mode & 0o777) == (ALICE, TEAM, 0o660)
        assert try_to_attach(name, as_user(BOB, TEAM)) == ""
        assert "no permission" in try_to_attach(name, as_user(BOB))
        with pytest.raises(DaemonError, match=f"another user \\(uid {ALICE}\\)"):
            Client.connect(name)
        assert not is_usable(name)
        assert "is healthy" in ngramd("status", "--name", name).stdout
    finally:
        run(*alice, *NGRAMD, "stop", "--name", name)


def test_sharing_with_a_group_that_one_is_not_in_is_refused(name):
    result = run(*as_user(ALICE), *NGRAMD, "start", "--name", name, f"--group={TEAM}", check=False)
    assert f"not a member of group {TEAM}" in result.stderr
    assert segments(name) == set()


@pytest.mark.parametrize("plant", ["file", "link", "folder"])
def test_what_another_user_planted_under_the_name_is_refused_and_left_alone(name, plant, tmp_path):
    path, target = path_of(name), tmp_path / "precious"
    target.write_text("precious")
    {"file": path.touch, "link": lambda: path.symlink_to(target), "folder": path.mkdir}[plant]()
    try:
        os.chown(path, BOB, BOB, follow_symlinks=False)
        result = ngramd("start", "--name", name, check=False)
        assert (result.returncode, "Traceback" in result.stderr) == (1, False)
        assert str(path) in result.stderr
        with pytest.raises(DaemonError):
            Client.connect(name)
        assert (path.lstat().st_uid, target.read_text()) == (BOB, "precious")
    finally:
        path.rmdir() if plant == "folder" else path.unlink()


def test_a_live_segment_that_another_user_opened_to_all_is_not_trusted(name, start_daemon):
    start_daemon(1)
    os.chown(path_of(name), BOB, TEAM)
    os.chmod(path_of(name), 0o666)
    assert "belongs to another user" in try_to_attach(name, as_user(ALICE, TEAM))


def test_a_full_dev_shm_fails_the_start_with_the_bytes_needed_and_free(name):
    script = 'mount -t tmpfs -o size=1m small /dev/shm && ! "$@" && ls /dev/shm'
    start = *NGRAMD, "start", "--name", name
    result = run("unshare", "--mount", "sh", "-c", script, "sh", *start, env=IN_DEV_SHM)
    assert "No space left on device): it needs " in result.stderr
    assert "bytes, and 1048576 are free" in result.stderr
    assert result.stdout == ""


def test_a_client_and_a_daemon_in_different_pid_namespaces_work_together(name):
    command = ["unshare", "--pid", "--kill-child", *NGRAMD, "start", "--name", name, "--workers=1"]
    doomed_client = f"""
import os
from ngramd.shm import Client
client = Client.connect({name!r}, None)
client.propose([client.open([1])], [[1]], 1)
os._exit(0)
"""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as container:
        try:
            assert b"is ready: pid 1," in container.stdout.readline()
            check_it_drafts(name)
            run("unshare", "--pid", "--fork", sys.executable, "-c", doomed_client)
            wait_until(lambda: read_status(name).clients == [])
            ngramd("stop", "--name", name)
            assert container.wait(30) == 0
        finally:
            container.kill()
