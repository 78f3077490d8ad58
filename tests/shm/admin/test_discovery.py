"""Which daemons are found, and in which folder."""

import contextlib
import os
import sys

import pytest

from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.discovery import find_daemons
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.segment.file import claim_name
from ngramd.shm.segment.mapping import Segment
from tests.shm.segment.test_isolation import ALICE, BOB, TEAM, as_user
from tests.support.processes import ngramd, run
from tests.support.traffic import check_it_drafts


def test_live_daemons_are_found_and_nothing_else(shm_dir):
    starting, other_version, damaged, dead = (
        Segment.create(name, 1) for name in ("starting", "other-version", "damaged", "dead")
    )
    other_version.control.header.wire_version += 1
    damaged.control.header.magic += 1
    dead.close()
    (shm_dir / "ngramd-text").write_text("no segment")
    (shm_dir / "ngramd-not a name").touch()
    (shm_dir / "ngramd-folder").mkdir()
    (shm_dir / "ngramd-link").symlink_to(shm_dir / "ngramd-starting")
    os.mkfifo(shm_dir / "ngramd-pipe")
    with contextlib.closing(claim_name("headerless")):
        assert find_daemons() == ["headerless", "other-version", starting.name]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_a_user_finds_its_own_daemons_and_its_groups_and_root_finds_all(shm_dir):
    owners = {
        "alices": (ALICE, ALICE, 0o600),
        "bobs": (BOB, BOB, 0o600),
        "open-to-all": (BOB, BOB, 0o666),
        "teams": (BOB, TEAM, 0o660),
    }
    running = [Segment.create(name, 1) for name in owners]
    for segment, (uid, gid, mode) in zip(running, owners.values(), strict=True):
        os.fchown(segment.locks.fileno(), uid, gid)
        os.fchmod(segment.locks.fileno(), mode)
    program = "from ngramd.shm.admin.discovery import find_daemons; print(*find_daemons())"
    assert run(*as_user(ALICE, TEAM), sys.executable, "-c", program).stdout == "alices teams\n"
    assert find_daemons() == list(owners)


def test_daemons_clients_and_commands_meet_in_the_folder_that_the_variable_names(shm_dir):
    with PrivateDaemon(1) as daemon:
        check_it_drafts(daemon.name)
        assert find_daemons() == [daemon.name]
        assert os.listdir(shm_dir) == [f"ngramd-{daemon.name}"]
        assert not os.path.exists(f"/dev/shm/ngramd-{daemon.name}")
        assert "is healthy" in ngramd("status", "--name", daemon.name).stdout
    assert os.listdir(shm_dir) == []


@pytest.mark.parametrize(
    ("folder", "fault"),
    [("shm", "not an absolute path"), ("/dev/shm/missing", "not a folder"), ("/proc", "a tmpfs")],
)
def test_a_bad_folder_is_refused_by_name(folder, fault, monkeypatch):
    monkeypatch.setenv("NGRAMD_SHM_DIR", folder)
    for attempt in (find_daemons, PrivateDaemon, Client.connect, lambda: Segment.create("a", 1)):
        with pytest.raises(DaemonError, match=f"NGRAMD_SHM_DIR is '{folder}', .*{fault}"):
            attempt()
