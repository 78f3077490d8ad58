"""Snapshots, and the `ngramd corpus` commands."""

import hashlib
import io
import json
import os
import re
import resource
import shutil
import struct
import time
from pathlib import Path

import numpy as np
import pytest

from ngramd.cli.logs.tokenizer import DEFAULT_TOKENIZER
from ngramd.daemon.corpus.persistence.snapshot import decode
from ngramd.daemon.corpus.store.batch import UNDATED, SnapshotError
from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.control import read_status, stop_daemon
from ngramd.shm.admin.corpus import export_corpus, forget_namespace
from ngramd.shm.limits import HISTORY_LEN_MAX
from ngramd.shm.segment.mapping import Segment
from tests.support.corpus import add, held, list_sizes, saved, snapshot_of
from tests.support.logs import as_jsonl, write_byte_tokenizer
from tests.support.processes import (
    SCRIPT,
    freeze,
    kill,
    ngramd,
    other_child,
    run,
    thaw,
    unique_name,
    wait_until,
    worker_pids,
)
from tests.support.suffix_traffic import knows, novel_text, suffix

FIXTURE = Path(__file__).with_name("corpus-v1.snapshot")
FIXTURE_2 = FIXTURE.with_name("corpus-v2.snapshot")
IN_FIXTURE = [
    ("shop", list(range(100, 230))),
    ("déjà vu@0123456789abcdef", [0, 2**31 - 1, *range(500, 530)]),
    ("shop", list(range(900, 800, -1))),
]


@pytest.fixture
def snapshot(folder):
    folder.mkdir()
    return folder / "corpus.snapshot"


@pytest.fixture
def start(start_daemon, snapshot):
    return lambda workers=1, **more: start_daemon(workers, state_dir=str(snapshot.parent), **more)


def in_format_1(names, owners, lengths, tokens, version=1):
    """Encode format 1 as docs/corpus.md specifies it, with no code of ours."""
    listed = json.dumps(names).encode()
    body = b"\x89ngramd\n" + struct.pack("<IIQQ", version, len(listed), len(owners), len(tokens))
    body += listed + struct.pack(f"<{2 * len(owners)}I{len(tokens)}i", *owners, *lengths, *tokens)
    return body + hashlib.sha256(body).digest()


def in_format_2(*frames):
    """Encode format 2 in the same way. Each frame is its names, its records and its tokens."""
    body = b"\x89ngramd\n" + struct.pack("<I", 2)
    for names, records, tokens in frames:
        listed = json.dumps(names).encode()
        body += struct.pack("<III", len(listed), len(records), len(tokens)) + listed
        body += b"".join(struct.pack("<qqiiii", *record) for record in records)
        body += struct.pack(f"<{len(tokens)}i", *tokens)
    body += bytes(12)
    return body + hashlib.sha256(body).digest()


def test_a_snapshot_of_format_2_opens_whole_with_its_ids_times_and_marks(start, name, snapshot):
    shutil.copy(FIXTURE_2, snapshot)
    start()
    assert sorted(held(name)) == sorted(IN_FIXTURE)
    records = [
        (7, 1_790_000_000_000, 0, 0, 130, 1),
        (2**60 - 1, 1, 1, 0, 32, 3),
        (0, 2, 0, 0, 100, 0),
    ]
    tokens = [token for _, text in IN_FIXTURE for token in text]
    assert FIXTURE_2.read_bytes() == in_format_2((["shop", IN_FIXTURE[1][0]], records, tokens))
    (batch,) = decode(io.BytesIO(b"".join(export_corpus(name))).read)
    kept = batch.records[["id", "began_ms", "length", "marks"]].tolist()
    assert sorted(kept) == sorted((*record[:2], *record[4:]) for record in records)


def test_a_snapshot_of_format_1_opens_whole(start, name, snapshot):
    shutil.copy(FIXTURE, snapshot)
    start()
    with Client.connect(name, None) as client:
        assert all(knows(client, *response) for response in IN_FIXTURE)
    assert (sorted(held(name)), saved(FIXTURE)) == (sorted(IN_FIXTURE), IN_FIXTURE)
    assert "imported 0 " in ngramd("corpus", "import", FIXTURE, "--name", name).stdout
    add(name, ("new", [1]))
    stop_daemon(name)
    assert snapshot.read_bytes()[8:12] == struct.pack("<I", 2)
    assert sorted(saved(snapshot)) == sorted([*IN_FIXTURE, ("new", [1])])


@pytest.mark.parametrize("flags", [[], ["--pin"]])
def test_every_forget_covers_format_1_however_new_its_file_is(start, name, snapshot, flags):
    start()
    forget_namespace(name, "shop")
    stop_daemon(name)
    copy = shutil.copy(FIXTURE, snapshot.parents[1])
    shutil.copy(FIXTURE, snapshot)
    shutil.copy(FIXTURE, aside := Path(f"{snapshot}.damaged-1"))
    start()
    assert held(name) == saved(snapshot) == saved(aside) == IN_FIXTURE[1:2]
    command = "corpus", "import", copy, "--name", name, *flags
    assert "left out 2 that have been forgotten" in ngramd(*command).stderr
    ngramd(*command, "--restore")
    assert sorted(held(name)) == sorted(saved(snapshot)) == sorted(IN_FIXTURE)


def test_format_1_expires_by_its_files_time_but_only_when_asked(start, name, snapshot):
    shutil.copy(FIXTURE, snapshot)
    os.utime(snapshot, (time.time() - 1000,) * 2)
    with pytest.raises(DaemonError, match="--retention 10m would drop 3 of the 3 "):
        start(retention_s=600)
    start(retention_s=600, discard_excess=True)
    assert held(name) == []


def test_the_corpus_outlives_a_stop_with_other_workers_and_another_size(start, name, snapshot):
    responses = [(f"user {seed % 3}", novel_text(1000, seed)) for seed in range(100)]
    start(3)
    add(name, *responses)
    stop_daemon(name)
    assert saved(snapshot) == responses
    assert snapshot.stat().st_mode & 0o777 == 0o600
    start(2, corpus_bytes=1 << 20, discard_excess=True)
    with Client.connect(name, None) as client:
        known = [knows(client, *response) for response in responses]
    assert all(known[-20:])
    assert not any(known[:50])
    assert read_status(name).steps == 100  # The load is no one's traffic.


def test_a_killed_daemon_loses_only_what_came_after_the_last_interval(start, name, snapshot):
    supervisor = start(snapshot_interval_s=1)
    add(name, ("a", novel_text(50)))
    wait_until(snapshot.exists)
    supervisor.kill()
    supervisor.wait()
    start()
    assert list_sizes(name) == [("a", 1, 50)]


def test_a_disk_that_fills_in_mid_save_keeps_the_last_good_snapshot(start, name, snapshot):
    shutil.copy(FIXTURE, snapshot)
    supervisor = start()
    resource.prlimit(supervisor.pid, resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    add(name, ("a", novel_text(100_000)))
    with pytest.raises(DaemonError, match=r"cannot save .* \(File too large\), so it is as it was"):
        forget_namespace(name, "shop")
    assert list(snapshot.parent.glob("*corpus.snapshot*")) == [snapshot]
    with pytest.raises(DaemonError, match="has stopped, but cannot save"):
        stop_daemon(name)
    assert supervisor.wait() == 1
    assert saved(snapshot) == IN_FIXTURE
    start()  # The forget was noted, and is carried out now.
    assert saved(snapshot) == held(name) == IN_FIXTURE[1:2]


def test_a_kill_in_mid_save_keeps_the_last_good_snapshot(start, name, snapshot):
    shutil.copy(FIXTURE, snapshot)
    dying_writer = (
        "import os, pathlib, sys\n"
        "from ngramd.daemon.corpus.persistence.snapshot import write_atomically\n"
        "chunks = (chunk or os.kill(os.getpid(), 9) for chunk in (bytes(100_000), None))\n"
        "write_atomically(pathlib.Path(sys.argv[1]), chunks)"
    )
    assert run(*SCRIPT, dying_writer, snapshot, check=False).returncode == -9
    assert len(list(snapshot.parent.iterdir())) == 2
    start()
    assert list(snapshot.parent.glob("*corpus.snapshot*")) == [snapshot]
    assert sorted(held(name)) == sorted(IN_FIXTURE)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "does not start as a snapshot does"),
        (b"{}" * 100, "does not start as a snapshot does"),
        (FIXTURE.read_bytes()[:-1], "its header promises"),
        (FIXTURE.read_bytes() + b"\0", "its header promises"),
        (FIXTURE.read_bytes()[:16] + b"\xff" * 200, "its header promises"),
        (in_format_1(["a"], [0], [1], [5], version=3), "format version 3"),
        (in_format_2((["a"], [(1, 1, 0, 0, 1, 1)], [5]))[:-40], "ends too soon"),
        (in_format_2() + b"\0", "goes on after"),
        (in_format_2()[:12] + b"\xff" * 12, "larger than any may be"),
        (in_format_2((["a"], [(1, 1, 1, 0, 1, 1)], [5])), "not listed"),
        (in_format_2((["a"], [(1, 1, 0, 0, 2, 1)], [5])), "do not add up"),
        (in_format_2((["a"], [(-1, 1, 0, 0, 1, 1)], [5])), "id is out of range"),
        (in_format_2((["a"], [(1, 2**60, 0, 0, 1, 1)], [5])), "began_ms is out of range"),
        (in_format_2((["a"], [(1, 1, 0, 0, 1, 8)], [5])), "marks is out of range"),
        (in_format_2((["a"], [(1, 1, 0, 0, 1, UNDATED)], [5])), "marks is out of range"),
        (in_format_2((["a"], [(1, 1, 0, 3, 1, 1)], [5])), "without its start"),
        (in_format_2((["a"], [(1, 1, 0, 0, 1, 1)], [-1])), "the token -1"),
        (in_format_1({"a": 1}, [0], [1], [5]), "namespaces are malformed"),
        (in_format_1([""], [0], [1], [5]), "namespaces are malformed"),
        (in_format_1(["a"], [1], [1], [5]), "not listed"),
        (in_format_1(["a"], [0], [2], [5]), "do not add up"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_snapshot_is_refused_with_its_fault(snapshot, data, reason):
    snapshot.write_bytes(data)
    with pytest.raises(SnapshotError, match=reason):
        saved(snapshot)


def test_a_response_longer_than_any_history_is_refused(snapshot):
    snapshot.write_bytes(snapshot_of([("a", range(HISTORY_LEN_MAX + 1))]))
    with pytest.raises(SnapshotError, match="no request could have given"):
        saved(snapshot)


def test_a_snapshot_with_a_stray_minus_one_opens_with_all_else(start, name, snapshot):
    tokens = [1, 2, -1, 3, -1, -1, 4, -2, 5, -1]
    snapshot.write_bytes(in_format_1(["a", "b"], [0, 1, 1, 0], [4, 1, 3, 2], tokens))
    start()
    assert list(snapshot.parent.glob("*corpus.snapshot*")) == [snapshot]
    assert held(name) == [("a", [1, 2]), ("a", [3]), ("a", [5]), ("b", [4, -2])]


def test_a_minus_one_that_is_written_over_a_lane_is_never_stored(start, name, snapshot):
    start()
    text, segment = novel_text(30), Segment.attach(name)
    with Client.connect(name, None) as client:
        request = client.open([], suffix("a"))
        client.propose([request], [[]], 0)
        freeze(worker_pids(name)[0])
        client.submit([request], [text], 0)
        offset = segment.geometry.token_ring_offset(0)
        rings = np.frombuffer(segment.memory, np.int32, offset=offset)
        (index,) = np.flatnonzero(rings == text[10])
        rings[index] = -1
        thaw(worker_pids(name)[0])
        client.collect()
    assert read_status(name).workers[0].malformed_records == 1
    stop_daemon(name)
    assert saved(snapshot) == [("a", text)]


def test_many_short_responses_are_loaded_and_imported_with_no_step(start, name, snapshot, tmp_path):
    responses = [(f"user {number % 1000}", [number, number + 1]) for number in range(200_000)]
    snapshot.write_bytes(snapshot_of(responses[::2]))
    (path := tmp_path / "all").write_bytes(snapshot_of(responses))
    start(2, corpus_bytes=256 << 20)
    imported = ngramd("corpus", "import", path, "--name", name)
    assert "left out 100000 that the corpus has already" in imported.stderr
    status = read_status(name)
    assert (status.stored_tokens, status.steps, status.workers[0].drafts) == (400_000, 0, 0)
    assert sorted(held(name)) == sorted(responses)


def test_an_import_of_many_frames_arrives_whole(start, name, tmp_path):
    responses = [("a", np.arange(1_000_000) + number) for number in range(6)]
    (path := tmp_path / "large").write_bytes(snapshot_of(responses))
    start(corpus_bytes=256 << 20)
    assert "6 responses of 6000000" in ngramd("corpus", "import", path, "--name", name).stdout
    assert b"".join(export_corpus(name)) == path.read_bytes()


@pytest.mark.parametrize(
    "valid",
    [
        in_format_1(["a", "b"], [1, 0], [2, 1], [5, 6, 7]),
        in_format_2((["b"], [(1, 1, 0, 0, 2, 1)], [5, 6]), (["a"], [(2, 1, 0, 0, 1, 0)], [7])),
    ],
    ids=["format 1", "format 2"],
)
def test_every_changed_byte_is_noticed(snapshot, valid):
    snapshot.write_bytes(valid)
    assert saved(snapshot) == [("b", [5, 6]), ("a", [7])]
    for index in range(len(valid)):
        snapshot.write_bytes(valid[:index] + bytes([valid[index] ^ 1]) + valid[index + 1 :])
        with pytest.raises(SnapshotError):
            saved(snapshot)


def test_each_damaged_snapshot_is_set_aside_with_a_message(name, snapshot):
    for number in (1, 2):
        snapshot.write_bytes(b"damage %d" % number)
        started = ngramd("start", "--name", name, "--detach", "--state-dir", snapshot.parent)
        add(name, ("a", [number]))
        ngramd("stop", "--name", name)
        assert f"set aside as corpus.snapshot.damaged-{number}" in started.stderr
        assert saved(snapshot) == [("a", [number])]
    assert Path(f"{snapshot}.damaged-1").read_bytes() == b"damage 1"


def test_a_state_dir_that_is_taken_or_unusable_is_refused(start, snapshot):
    start()
    for folder, message in [(snapshot.parent, "another daemon"), ("/proc/none", "cannot keep")]:
        flags = ("--name", unique_name(), "--detach", "--state-dir", folder)
        assert message in ngramd("start", *flags, check=False).stderr


def test_what_is_forgotten_leaves_the_snapshot_at_once_under_every_scope(start, name, snapshot):
    shutil.copy(FIXTURE, snapshot)
    start()
    add(name, ("déjà vu", [1, 2]), ("déjà vu@home", [3]))
    ngramd("corpus", "forget", "déjà vu", "--name", name)
    assert saved(snapshot) == [IN_FIXTURE[0], IN_FIXTURE[2], ("déjà vu@home", [3])]
    again = ngramd("corpus", "forget", "déjà vu", "--name", name, check=False)
    assert (again.returncode, "holds nothing of" in again.stderr) == (1, True)


def test_an_export_warms_another_daemon(start_daemon, name, daemon, tmp_path):
    namespace, path = unique_name(), tmp_path / "warm"
    responses = [(namespace, novel_text(5000, seed)) for seed in range(20)]  # Many messages.
    add(daemon.name, *responses, ("other", [1]))
    ngramd("corpus", "export", path, "--name", daemon.name, "--namespace", namespace)
    assert (saved(path), path.stat().st_mode & 0o777) == (responses, 0o600)
    start_daemon(2)
    assert "20 responses of 100000" in ngramd("corpus", "import", path, "--name", name).stdout
    with Client.connect(name, None) as client:
        assert all(knows(client, *response) for response in responses)


def test_a_log_is_imported_without_its_prompts_or_not_at_all(start_daemon, name, tmp_path):
    start_daemon(1)
    log, namespace = tmp_path / "log.jsonl", "\x1b[31mred\nrow"
    record = {"prompt_token_ids": novel_text(50), "response_token_ids": novel_text(30, 1)}
    log.write_text(json.dumps(record) + "\n{broken\n")
    command = ("corpus", "import", log, "--name", name)
    assert "needs a --namespace" in ngramd(*command, check=False).stderr
    assert "log.jsonl:2" in ngramd(*command, "--namespace", namespace, check=False).stderr
    assert ngramd("corpus", "list", "--name", name).stdout == "the corpus is empty\n"
    ngramd(*command, "--namespace", namespace, "--skip-bad")
    (listed,) = json.loads(ngramd("corpus", "list", "--name", name, "--json").stdout)
    assert (listed["namespace"], listed["responses"], listed["tokens"]) == (namespace, 1, 30)
    assert "imported 0 " in ngramd(*command, "--namespace", namespace, "--skip-bad").stdout
    for shown in ("corpus list", "status"):
        rows = ngramd(*shown.split(), "--name", name).stdout
        assert re.search(r"\n +1 +30 +\d+ +\d+s +0 +no  \\x1b\[31mred\\nrow\n", rows)
        assert "0.0% full" in rows


def test_an_import_of_text_warns_if_it_uses_the_default_tokenizer(start_daemon, name, tmp_path):
    start_daemon(1)
    (folder := tmp_path / DEFAULT_TOKENIZER).mkdir(parents=True)  # It stands in for the hub's.
    write_byte_tokenizer(folder)
    (tmp_path / "text").write_text(as_jsonl([{"prompt": "Say hello.", "response": "Hello."}]))
    (tmp_path / "ids").write_text(as_jsonl([{"prompt": [1], "response": [2, 3]}]))

    def notes(*arguments, env=None):
        command = "corpus", "import", "--name", name, "--namespace=team", *arguments
        return ngramd(*command, cwd=tmp_path, env=env).stderr

    warning = f"{DEFAULT_TOKENIZER}. An engine with another tokenizer will not draft from it."
    assert warning in notes("text")
    assert [tokens for _, tokens in held(name)] == [list(b"Hello.")]
    assert warning in notes("text", "--unscoped")
    assert warning in notes("text", "--tokenizer=")
    assert "Warning" not in notes("text", "--tokenizer", DEFAULT_TOKENIZER)
    assert "Warning" not in notes("text", env={"NGRAMD_TOKENIZER": DEFAULT_TOKENIZER})
    assert "Warning" not in notes("ids")


def test_a_caller_that_leaves_or_a_job_that_dies_holds_up_no_later_command(start_daemon, name):
    start_daemon(1)
    add(name, ("a", novel_text(100_000)))
    for is_killed in (False, True):
        parts = export_corpus(name)
        next(parts)
        if is_killed:
            kill(other_child(name))
            with pytest.raises(DaemonError, match="ended with signal 9"):
                list(parts)
        parts.close()
        assert list_sizes(name) == [("a", 1, 100_000)]
