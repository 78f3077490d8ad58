"""`ngramd list`, and what `status` says of other daemons."""

import json

from ngramd.shm import Client, PrivateDaemon
from ngramd.shm.admin.control import read_status
from ngramd.shm.segment.mapping import Segment
from tests.support.corpus import add
from tests.support.processes import freeze, ngramd, thaw, wait_until
from tests.support.suffix_traffic import novel_text


def test_it_shows_every_daemon_as_it_is(shm_dir, name, start_daemon, tmp_path):
    assert ngramd("list").stdout == f"no daemon of yours is running in {shm_dir}\n"
    assert "Other daemons" not in ngramd("status", check=False).stderr
    pid = start_daemon(1, retention_s=7 * 86_400, state_dir=str(tmp_path)).pid
    add(name, ("a", novel_text(100)))
    held_bytes = wait_until(lambda: read_status(name).corpus.held_bytes)
    older, _starting = Segment.create("older", 1), Segment.create("starting", 1)
    older.control.header.wire_version -= 1
    with PrivateDaemon(1) as hung, Client.connect(name, engine_name="chat"):
        freeze(worker := read_status(hung.name).workers[0].pid)
        freeze(supervisor := read_status(hung.name).pid)  # Or it would replace the worker.
        try:
            listed = {one.pop("name"): one for one in json.loads(ngramd("list", "--json").stdout)}
            printed = ngramd("list").stdout
            refusal = ngramd("status", check=False)
        finally:
            thaw(worker)
            thaw(supervisor)
    assert {key: (one["health"], one["private"]) for key, one in listed.items()} == {
        "older": ("mismatched", False),
        hung.name: ("unhealthy", True),
        "starting": ("starting", False),
        name: ("healthy", False),
    }
    assert listed[name] == {
        "private": False,
        "health": "healthy",
        "problems": [],
        "pid": pid,
        "engines": ["chat"],
        "held_bytes": held_bytes,
        "corpus_bytes": 32 << 20,
        "retention_s": 7 * 86_400,
        "has_state_dir": True,
        "fleet": None,
    }
    assert f"{name} {pid} no healthy 1 0.0 MiB 7d yes none" in " ".join(printed.split())
    assert f"{hung.name}: worker 0 does not answer" in printed
    assert "older: daemon 'older' uses wire version" in printed
    assert refusal.returncode == 1
    assert "no daemon named 'default' is running" in refusal.stderr
    assert f"Other daemons are running: {', '.join(listed)}. `ngramd list`" in refusal.stderr
