"""What a release stored opens, whole."""

import shutil
import time
from pathlib import Path

import pytest

from ngramd.shm import Client
from tests.support.corpus import held, list_sizes, load, namespace_info
from tests.support.processes import ngramd
from tests.support.suffix_traffic import knows

# Format 1: a daemon of daa89de saved it when it stopped.
SNAPSHOT = Path(__file__).with_name("corpus-daa89de.snapshot")
RESPONSES = [
    ("shop", list(range(100, 230))),
    ("déjà vu/ada@0123456789abcdef", [0, 2**31 - 1, *range(500, 530), -2]),
    ("é" * 127, list(range(3000, 4000))),
    ("shop", list(range(900, 800, -1))),
]
# A daemon of 6f60da3 left this folder, and wrote that log. It had forgotten "gone" recursively.
STATE, LOG = SNAPSHOT.with_name("state-6f60da3"), SNAPSHOT.with_name("log-6f60da3.json")
IN_STATE = [
    ("base", list(range(900, 800, -1))),
    ("déjà vu@0123456789abcdef", [0, 2**31 - 1, 5]),
    ("shop", list(range(100, 230))),
]


def check_it_has_what_6f60da3_stored(name):
    assert sorted(held(name)) == IN_STATE
    assert namespace_info(name, "base").pinned
    assert load(name, [("gone/bob", [1])], age_s=time.time() - 1).forgotten == 1


def test_a_state_folder_that_the_release_wrote_opens_whole(start_daemon, name, tmp_path):
    folder = shutil.copytree(STATE, tmp_path / "state")
    start_daemon(1, state_dir=str(folder))
    check_it_has_what_6f60da3_stored(name)
    assert (folder / "audit.jsonl").read_text().startswith((STATE / "audit.jsonl").read_text())


@pytest.mark.parametrize("way", ["state folder", "import"])
def test_a_snapshot_that_the_release_wrote_opens_whole(start_daemon, name, tmp_path, way):
    if way == "state folder":
        shutil.copy(SNAPSHOT, tmp_path / "corpus.snapshot")
    start_daemon(2, state_dir=str(tmp_path))
    if way == "import":
        ngramd("corpus", "import", SNAPSHOT, "--name", name)
    sizes = [(RESPONSES[1][0], 1, 33), ("shop", 2, 230), ("é" * 127, 1, 1000)]
    assert list_sizes(name) == sizes
    with Client.connect(name, None) as client:
        for namespace, tokens in RESPONSES:
            assert knows(client, namespace, tokens)
            assert knows(client, namespace, tokens[-21:])
