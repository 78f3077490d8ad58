"""A forget leaves nothing behind, and nothing brings it back unasked."""

import json
import os
import random
import time
import unicodedata

import pytest

from ngramd.daemon.corpus.deletion.ledger import nearest_names
from ngramd.shm import Client, PrivateDaemon
from ngramd.shm.admin.control import read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from tests.support.corpus import (
    SECRET,
    add,
    count_traces,
    files_of,
    held,
    list_sizes,
    load,
    saved,
    shared_memory_of,
    snapshot_of,
)
from tests.support.memory import remembers
from tests.support.processes import kill, ngramd, wait_until, worker_pids
from tests.support.suffix_traffic import decode, forked_text, novel_text, suffix

SCOPE = "@0123456789abcdef"
ACMES = ["acme", f"acme{SCOPE}", "/acme", f"/acme{SCOPE}"]
CHILDREN = ["acme/ada", f"acme/ada/pets{SCOPE}", "/acme/bob"]
OTHERS = ["acme2", "Acme", "acme@home", "shop/acme", "ac"]


def names(name):
    return {size.namespace for size in list_sizes(name)}


def audit_log(folder):
    return [json.loads(line) for line in (folder / "audit.jsonl").read_text().splitlines()]


def test_a_name_covers_its_spellings_and_with_recursive_its_children(start, name):
    start()
    add(name, *((namespace, [1, 2]) for namespace in ACMES + CHILDREN + OTHERS))
    said = ngramd("corpus", "forget", "acme", "--name", name).stderr
    assert names(name) == {*CHILDREN, *OTHERS}
    assert all(repr(namespace) in said for namespace in [*ACMES, *CHILDREN, "shop/acme"])
    assert "--recursive takes those below" in said
    ngramd("corpus", "forget", "acme", "--name", name, "--recursive")
    assert names(name) == set(OTHERS)
    add(name, (unicodedata.normalize("NFD", "café"), [1]), ("é" * 127, [1]))
    assert [len(forget_namespace(name, one).namespaces) for one in ("café", "é" * 127)] == [1, 1]


def test_a_whole_name_is_nearer_than_a_part_of_another():
    assert nearest_names("Acme", ["/acme", "a/acme", "acme", "acme/ada"])[0] == "acme"


def test_forget_with_no_daemon_points_to_the_state_folder(name):
    assert "--state-dir" in ngramd("corpus", "forget", "acme", "--name", name, check=False).stderr


def test_a_name_that_matches_nothing_gets_the_nearest(start, name, tmp_path):
    start()
    add(name, (f"acme{SCOPE}", [1]), ("zebra", [1]))
    for command in (["forget", "Acne"], ["export", tmp_path / "out", "--namespace=Acne"]):
        failed = ngramd("corpus", *command, "--name", name, check=False)
        assert failed.returncode == 1
        assert "holds nothing of 'Acne'. The nearest: 'acme'." in failed.stderr
    assert len(names(name)) == 2


def drafts_and_confidences(client, namespace, text):
    request, steps = client.open([1], suffix(namespace)), []
    for start in range(0, len(text), 3):
        drafts = client.propose([request], [text[start : start + 3]], 8)
        steps.append((drafts.tolist(), drafts.confidences.tolist()))
    client.finish(request)
    return steps


def test_drafts_afterwards_are_those_of_a_daemon_that_never_saw_it(start_daemon, name):
    text = forked_text(random.Random(0), 30_000)  # Its contexts overflow their buckets.
    parts = [text[start : start + 300] for start in range(0, len(text), 300)]
    namespaces, results = ["acme", "other", "acme/ada"], []
    for has_seen_it in (True, False):
        start_daemon(1)
        with Client.connect(name, None) as client:
            for number, part in enumerate(parts[:90]):
                if has_seen_it or namespaces[number % 3] == "other":
                    decode(client, suffix(namespaces[number % 3]), [], part)
            if has_seen_it:
                forget_namespace(name, "acme", recursive=True)
            probes = zip(namespaces * 3, parts[90:], strict=False)
            results.append([drafts_and_confidences(client, *probe) for probe in probes])
        stop_daemon(name)
    assert results[0] == results[1]


def test_no_token_is_left_in_shared_memory_or_the_folder_and_none_returns(start, name, folder):
    folder.mkdir()
    (folder / "corpus.snapshot").write_bytes(snapshot_of([("acme", SECRET)])[:-1])  # Damaged.
    (folder / "corpus.snapshot.damaged-1").write_bytes(snapshot_of([("acme", SECRET), ("b", [1])]))
    start(corpus_bytes=1 << 20, snapshot_interval_s=1)
    load(name, [("acme/pinned", SECRET[:100])], pin=True)
    add(name, ("acme/ada", SECRET), *(("busy", novel_text(500, seed)) for seed in range(150)))
    with Client.connect(name, None) as client:
        decode(client, suffix("acme/ada"), [], SECRET)
        request = client.open(SECRET[:50], suffix("acme"))
        client.propose([request], [SECRET[:300]], 8)
        wait_until((folder / "corpus.snapshot").exists)
        assert count_traces(shared_memory_of(name), SECRET) == len(SECRET)
        assert count_traces(files_of(folder), SECRET) == len(SECRET)
        warnings = forget_namespace(name, "acme", recursive=True).warnings
        assert count_traces([*shared_memory_of(name), *files_of(folder)], SECRET) == 0
        assert not any(b"acme/ada" in blob for blob in [*shared_memory_of(name), *files_of(folder)])
        client.propose([request], [SECRET[300:400]], 0)
        for pid in worker_pids(name):  # So that all of it is sent again.
            kill(pid)
        client.propose([request], [SECRET[400:500]], 0)
        stop_daemon(name)
        start()
        client.propose([request], [SECRET[500:]], 0)
    assert names(name) == {"busy"}
    assert count_traces([*shared_memory_of(name), *files_of(folder)], SECRET) == 0
    assert saved(folder / "corpus.snapshot.damaged-1") == [("b", [1])]
    assert ["damaged-2 is removed" in warning for warning in warnings] == [True]
    add(name, ("acme", [1, 2]))  # A new response is welcome.
    assert ("acme", [1, 2]) in held(name)


def test_an_older_export_brings_it_back_only_when_asked(start, name, folder, tmp_path):
    start()
    add(name, ("acme/ada's text", SECRET), ("other", [1]))
    export = tmp_path / "export"
    ngramd("corpus", "export", export, "--name", name)
    ngramd("corpus", "forget", "acme", "--recursive", "--name", name)
    stop_daemon(name)
    (folder / "corpus.snapshot").write_bytes(export.read_bytes())  # As from a backup.
    start()
    assert (names(name), saved(folder / "corpus.snapshot")) == ({"other"}, [("other", [1])])
    assert "--restore brings them back" in ngramd("corpus", "import", export, "--name", name).stderr
    assert names(name) == {"other"}
    ngramd("corpus", "import", export, "--name", name, "--restore")
    stop_daemon(name)
    start()
    lines = audit_log(folder)
    assert ("acme/ada's text", SECRET) in held(name)
    assert [line["action"] for line in lines] == ["export", "forget", "import", "import"]
    assert {line["by"] for line in lines} == {f"uid {os.getuid()}"}
    assert (lines[1]["name"], lines[1]["tokens"], lines[2]["forgotten"]) == ("acme", 600, 1)
    assert "ada" not in json.dumps(lines)


def test_a_stopped_daemons_folder_forgets_too(start, name, folder, tmp_path):
    start()
    add(name, ("acme/ada", SECRET), ("other", [1]))
    ngramd("corpus", "export", export := tmp_path / "export", "--name", name)
    command = "corpus", "forget", "acme", "--recursive", "--state-dir"
    assert "give its --name" in ngramd(*command, folder, check=False).stderr
    assert "is not a folder in which" in ngramd(*command, tmp_path / "typo", check=False).stderr
    stop_daemon(name)
    assert "forgot 'acme/ada'" in ngramd(*command, folder).stderr
    assert count_traces(files_of(folder), SECRET) == 0
    assert audit_log(folder)[-1]["responses"] == 1
    start()
    ngramd("corpus", "import", export, "--name", name)
    assert held(name) == [("other", [1])]
    ngramd("corpus", "forget", "other", "--name", name, env={"NGRAMD_STATE_DIR": str(folder)})
    assert held(name) == []


def test_an_export_of_a_name_has_what_a_forget_of_it_would_erase(start, name, tmp_path):
    start()
    add(name, *((namespace, [1, 2]) for namespace in ACMES + CHILDREN + OTHERS))
    for flags, expected in ([], ACMES), (["--recursive"], ACMES + CHILDREN):
        ngramd("corpus", "export", tmp_path / "out", "--name", name, "--namespace=acme", *flags)
        assert [namespace for namespace, _ in saved(tmp_path / "out")] == expected


@pytest.mark.parametrize("rotation", ["moved", "moved and created", "copied and truncated"])
def test_a_rotated_ledger_hides_no_forget_and_is_written_again(start, name, folder, rotation):
    start()
    add(name, ("first", [1]), ("acme", SECRET), ("other", [2]))
    forget_namespace(name, "first")
    ledger = folder / "forgotten.jsonl"
    if rotation.startswith("moved"):
        ledger.rename(folder.parent / "rotated")
    if rotation != "moved":
        ledger.write_text("")
    assert forget_namespace(name, "acme").namespaces == ["acme"]
    assert held(name) == [("other", [2])]
    assert count_traces([*shared_memory_of(name), *files_of(folder)], SECRET) == 0
    whole = ledger.read_text()
    assert [json.loads(line)["name"] for line in whole.splitlines()] == ["first", "acme"]
    ledger.unlink()
    wait_until(lambda: ledger.exists() and ledger.read_text() == whole)  # With no command.


def test_an_interrupted_forget_is_finished_in_set_aside_snapshots(start, name, folder):
    start()
    add(name, ("earlier", [1]))
    forget_namespace(name, "earlier")
    stop_daemon(name)
    whole = snapshot_of([("acme", SECRET), ("b", [1])], age_s=5)
    (folder / "corpus.snapshot.damaged-1").write_bytes(whole)
    (folder / "corpus.snapshot.damaged-2").write_bytes(whole[:-1])
    spared = snapshot_of([("acme2", [1]), ("earlier", [2])])[:-1]  # From after that forget.
    (folder / "corpus.snapshot.damaged-3").write_bytes(spared)
    line = {"name": "acme", "is_recursive": False, "until_ms": int(time.time() * 1000)}
    with (folder / "forgotten.jsonl").open("a") as ledger:
        print(json.dumps(line), file=ledger)
    start()
    assert count_traces(files_of(folder), SECRET) == 0
    assert saved(folder / "corpus.snapshot.damaged-1") == [("b", [1])]
    assert (folder / "corpus.snapshot.damaged-3").read_bytes() == spared


@pytest.mark.parametrize("tree", [False, True])
def test_no_process_of_the_daemon_keeps_it_in_its_own_memory(start, name, tree):
    start(corpus_bytes=1 << 20)
    with Client.connect(name, None) as client:
        for _ in range(2):  # The history grows, and the second response is drafted from the first.
            decode(client, suffix("acme/ada", tree=tree), SECRET[:20], SECRET)
    add(name, *(("busy", novel_text(500, seed)) for seed in range(100)))  # So the sweep moves it.
    wait_until(lambda: not any(worker.requests for worker in read_status(name).workers))
    assert remembers(name, SECRET)
    forget_namespace(name, "acme", recursive=True)
    assert not remembers(name, SECRET)


def test_with_no_name_it_reaches_every_daemon(shm_dir):
    assert "no daemon is running" in ngramd("corpus", "forget", "acme", check=False).stderr
    with PrivateDaemon(1) as first, PrivateDaemon(1) as second:
        for daemon in (first, second):
            add(daemon.name, ("acme", [1]), ("b", [2]), ("c", [3]))
        said = ngramd("corpus", "forget", "acme").stderr
        assert all(f"'acme' in daemon {one.name!r}" in said for one in (first, second))
        said = ngramd("corpus", "forget", "b", "--name", first.name).stderr
        assert f"were not asked: {second.name!r}" in said
        assert (names(first.name), names(second.name)) == ({"c"}, {"b", "c"})
