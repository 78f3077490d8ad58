"""Each response is stored once and whole, whatever happens to its worker, daemon or import."""

import contextlib

import pytest

from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.control import read_status, stop_daemon
from ngramd.shm.admin.corpus import export_corpus, import_snapshot
from ngramd.shm.limits import CLIENTS_MAX
from tests.support.corpus import held, list_sizes, load, snapshot_of
from tests.support.processes import freeze, kill, ngramd, thaw, wait_until, worker_pids
from tests.support.suffix_traffic import novel_text, suffix

TEXTS = [novel_text(90, seed) for seed in range(24)]
STEPS = 30
FAULTS = {
    "none": {},
    "killed workers": {7: "kill", 19: "kill", STEPS - 1: "kill"},
    "frozen at the last steps": {STEPS - 3: "freeze", "finished": "thaw"},
    "frozen until the client has left": {STEPS - 3: "freeze", "closed": "thaw"},
    "frozen, and then killed": {9: "kill", STEPS - 3: "freeze", "finished": "kill"},
    "a restart": {15: "restart"},
    "a restart after the last step": {STEPS - 2: "freeze", "finished": "restart"},
    "a daemon that is killed": {15: "crash"},
}


@pytest.mark.parametrize("faults", FAULTS)
def test_24_responses_of_90_tokens_are_stored_exactly(start_daemon, name, tmp_path, faults):
    supervisors = [start_daemon(2, state_dir=str(tmp_path))]

    def inject_fault(moment):
        fault = FAULTS[faults].get(moment)
        if fault in ("restart", "crash"):
            stop_daemon(name) if fault == "restart" else supervisors[-1].kill()
            supervisors[-1].wait()
            supervisors.append(start_daemon(3, state_dir=str(tmp_path)))
        elif fault:
            restarts = read_status(name).restarts
            for pid in worker_pids(name):
                {"kill": kill, "freeze": freeze, "thaw": thaw}[fault](pid)
            wait_until(lambda: fault != "kill" or read_status(name).restarts == restarts + 2)

    def is_whole():
        return sorted(held(name)) == sorted(("a", text) for text in TEXTS)

    with Client.connect(name) as client:
        requests = [client.open([number], suffix("a")) for number in range(len(TEXTS))]
        for step in range(STEPS):
            inject_fault(step)
            client.propose(requests, [text[3 * step :][:3] for text in TEXTS], 4)
        for request in requests:
            client.finish(request)
        inject_fault("finished")
        if FAULTS[faults].get("finished") in ("thaw", "kill"):
            wait_until(is_whole)  # With no further call.
    inject_fault("closed")
    wait_until(is_whole)
    assert list_sizes(name) == [("a", 24, 2160)]


def test_an_import_that_failed_half_way_is_completed_by_the_next(start_daemon, name):
    start_daemon(1)
    responses = [("a", novel_text(10_000, seed)) for seed in range(100)] + [("a", [5])] * 2
    data = snapshot_of(responses)
    with pytest.raises(DaemonError, match="ends too soon"):
        import_snapshot(name, [data[: len(data) // 2]])
    ((_, stored, _),) = list_sizes(name)
    assert 0 < stored < 100
    assert import_snapshot(name, [data])[::2] == (102 - stored, stored, 0)
    assert load(name, responses).responses == 0
    assert sorted(held(name)) == sorted(responses)


def test_an_import_needs_no_client_slot(start_daemon, name, tmp_path):
    start_daemon(1)
    (path := tmp_path / "file").write_bytes(snapshot_of([("a", TEXTS[0])]))
    with contextlib.ExitStack() as clients:
        for _ in range(CLIENTS_MAX):
            clients.enter_context(Client.connect(name))
        with pytest.raises(DaemonError):
            Client.connect(name)
        ngramd("corpus", "import", path, "--name", name)
    assert held(name) == [("a", TEXTS[0])]


def test_an_export_of_a_response_in_flight_is_completed_by_a_later_one(start_daemon, name, daemon):
    namespace, exports = f"growing {name}", []
    with Client.connect(daemon.name, None) as client:
        request = client.open([], suffix(namespace))
        for part in (TEXTS[0][:40], TEXTS[0][40:]):
            client.propose([request], [part], 0)
            exports.append(b"".join(export_corpus(daemon.name, [namespace])))
    start_daemon(1)
    assert [import_snapshot(name, [data]).tokens for data in exports * 2] == [40, 50, 0, 0]
    assert held(name) == [(namespace, TEXTS[0])]
