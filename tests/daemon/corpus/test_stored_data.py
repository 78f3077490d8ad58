"""No mistaken setting, no kill and no full disk loses what is stored."""

import json
import os
import time

import pytest

from ngramd.shm import DaemonError
from ngramd.shm.admin.control import find_problems, read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from tests.support.corpus import (
    SECRET,
    add,
    count_traces,
    files_of,
    held,
    load,
    saved,
    shared_memory_of,
    snapshot_of,
)
from tests.support.disks import mounted_disk
from tests.support.processes import ngramd, wait_until
from tests.support.suffix_traffic import novel_text

DAY_S, MIB = 86_400, 1 << 20
BULK = [("busy", novel_text(1000, seed)) for seed in range(100)]  # A MiB holds a third of this.


@pytest.fixture
def disk(tmp_path):
    with mounted_disk(tmp_path / "disk") as mounted:
        yield mounted


def test_a_shorter_retention_is_refused_until_it_is_meant(start, name, folder):
    start(retention_s=7 * DAY_S)
    load(name, [("a", [1]), ("a", [2])], age_s=3600)
    load(name, [("pinned", [3])], age_s=3600, pin=True)
    add(name, ("a", [4]))
    stop_daemon(name)
    before = files_of(folder)
    command = "start", "--name", name, "--detach", "--state-dir", folder, "--retention", "7m"
    refusal = ngramd(*command, check=False)
    assert (refusal.returncode, files_of(folder)) == (1, before)
    assert "--retention 7m, which was 7d, would drop 2 of the 4 stored responses" in refusal.stderr
    assert "--discard-excess" in refusal.stderr
    start(retention_s=420, discard_excess=True)
    assert saved(folder / "corpus.snapshot") == held(name) == [("pinned", [3]), ("a", [4])]
    assert json.loads((folder / "settings.json").read_text())["retention_s"] == 420


def test_a_smaller_corpus_is_refused_only_if_it_drops_responses(start, name):
    start()
    load(name, BULK)
    stop_daemon(name)
    with pytest.raises(DaemonError, match=r"1MiB, which was 16MiB, would drop 6\d of the 100 "):
        start(corpus_bytes=MIB)
    start(corpus_bytes=4 * MIB)
    assert held(name) == BULK


def test_the_same_settings_are_never_refused(start, name, folder):
    """The snapshot has more than fits, and responses that have expired since it was saved."""
    settings = {"corpus_bytes": MIB, "retention_s": 600}
    start(**settings)
    stop_daemon(name)
    for content in snapshot_of(BULK), snapshot_of([("a", [1])], age_s=DAY_S):
        (folder / "corpus.snapshot").write_bytes(content)
        start(**settings)
        stop_daemon(name)
    assert saved(folder / "corpus.snapshot") == []


def test_a_folder_with_no_record_of_its_settings_is_judged_by_its_snapshot(start, name, folder):
    folder.mkdir()
    (snapshot := folder / "corpus.snapshot").write_bytes(snapshot_of(BULK, age_s=8 * DAY_S))
    os.utime(snapshot, (time.time() - 2 * DAY_S,) * 2)  # They were 6 days old at the save.
    with pytest.raises(DaemonError, match="--retention 7m would drop 100 of the 100 "):
        start(retention_s=420)
    with pytest.raises(DaemonError, match="--corpus-size 1MiB would drop"):
        start(corpus_bytes=MIB)
    start(retention_s=7 * DAY_S)
    assert held(name) == []


def test_an_import_that_has_returned_outlives_a_kill(start, name):
    supervisor = start()
    load(name, [("a", [1]), ("b", [2])])
    load(name, [("b", [2]), ("c", [3])], pin=True)
    supervisor.kill()
    supervisor.wait()
    start()
    assert held(name) == [("a", [1]), ("b", [2]), ("c", [3])]
    assert read_status(name).corpus.pinned_bytes > 0


@pytest.mark.parametrize("fault", ["fill", "make_read_only"])
def test_with_a_broken_disk_an_export_works_and_the_rest_fails_openly(
    start, name, disk, tmp_path, fault
):
    start(state_dir=str(disk.state_dir))
    load(name, [("acme", SECRET)])
    add(name, ("unsaved", [1]))
    (disk.state_dir / "audit.jsonl").unlink()  # Or a line would fit into its last page.
    getattr(disk, fault)()
    ngramd("corpus", "export", tmp_path / "rescue", "--name", name)
    assert saved(tmp_path / "rescue") == [("acme", SECRET), ("unsaved", [1])]
    with pytest.raises(DaemonError, match="Nothing was imported"):
        load(name, [("new", [2])])
    assert find_problems(name) == []
    with pytest.raises(DaemonError, match=r"not all erased: cannot .* no longer drafts from it"):
        forget_namespace(name, "acme")
    assert held(name) == [("unsaved", [1])]
    assert count_traces(shared_memory_of(name), SECRET) == 0
    assert "cannot delete what is forgotten" in ngramd("status", "--name", name, check=False).stdout
    disk.repair()
    wait_until(lambda: not find_problems(name))
    assert count_traces(files_of(disk.state_dir), SECRET) == 0
    assert "acme" in (disk.state_dir / "forgotten.jsonl").read_text()
    lines = (disk.state_dir / "audit.jsonl").read_text().splitlines()
    actions = [json.loads(line)["action"] for line in lines]
    assert actions == ["export", "import", "forget", "export"]


def test_an_import_that_fits_the_disk_but_not_beside_the_snapshot_adds_nothing(start, name, disk):
    start(state_dir=str(disk.state_dir))
    load(name, BULK)
    disk.fill(room_bytes=100_000)
    with pytest.raises(DaemonError, match=r"cannot save .* Nothing was imported"):
        load(name, [("new", [2])])
    assert held(name) == saved(disk.state_dir / "corpus.snapshot") == BULK
    disk.repair()


@pytest.mark.parametrize("imports", [False, True])
def test_a_start_with_no_room_to_purge_serves_and_purges_later(start, name, disk, imports):
    settings = {"state_dir": str(disk.state_dir), "retention_s": 600}
    start(**settings)
    stop_daemon(name)
    (disk.state_dir / "corpus.snapshot").write_bytes(snapshot_of([("a", SECRET)], age_s=DAY_S))
    disk.fill()
    start(**settings)
    assert (held(name), len(find_problems(name))) == ([], 1)
    disk.repair()
    if imports:  # Its save comes before the retry, which then has nothing to do.
        load(name, [("b", [1, 2, 3])])
    wait_until(lambda: not find_problems(name))
    assert count_traces(files_of(disk.state_dir), SECRET) == 0
