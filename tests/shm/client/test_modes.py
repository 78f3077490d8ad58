"""An engine's switch and shadow mode, as a client and the `ngramd` command see them."""

import json
import random

import pytest

from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.control import read_status, stop_daemon
from ngramd.shm.admin.switches import Switch, set_switch
from ngramd.shm.wire.layout import SWITCHES_MAX
from tests.support.processes import freeze, ngramd, thaw, unique_name, wait_until, worker_pids
from tests.support.suffix_traffic import decode, forked_text, knows, novel_text, suffix

TEXT = novel_text(400)


@pytest.fixture
def engine():
    return unique_name()


def draft(client):
    request = client.open(TEXT + TEXT[:20], suffix())
    (tokens,) = client.propose([request], [[]], 8).tolist()
    client.finish(request)
    return tokens


def engine_set(daemon, engine, *flags, **options):
    return ngramd("engine", "set", engine, "--name", daemon, *flags, **options)


def test_the_switch_acts_on_every_client_of_that_name_and_on_no_other(daemon, engine):
    with (
        Client.connect(daemon.name, None, engine_name=engine) as one,
        Client.connect(daemon.name, None, engine_name=engine) as replica,
        Client.connect(daemon.name, None, engine_name=engine + "2") as other,
    ):
        for flags, length in [
            (["--mode", "off"], 0),
            (["--mode", "on", "--max-draft-tokens", "3"], 3),
            (["--mode", "shadow"], 0),
            (["--mode", "on"], 8),
            (["--mode", "on", "--max-draft-tokens", "0"], 0),
        ]:
            assert "2 client(s) attached" in engine_set(daemon.name, engine, *flags).stdout
            assert draft(one) == draft(replica) == TEXT[20 : 20 + length]
            assert draft(other) == TEXT[20:28]
            assert read_status(daemon.name).by_engine[engine].mode == flags[1]
        ngramd("engine", "reset", engine, "--name", daemon.name)
        assert draft(one) == TEXT[20:28]


def test_a_name_that_no_engine_has_is_set_for_later_with_a_warning(daemon, client, engine):
    assert "called 'unnamed'" in engine_set(daemon.name, engine, "--mode", "off").stderr
    assert engine in ngramd("status", "--name", daemon.name).stdout
    with Client.connect(daemon.name, None, engine_name=engine) as later:
        assert draft(later) == []


@pytest.mark.parametrize("mode", ["off", "shadow"])
def test_a_client_that_is_not_on_never_waits_even_with_no_deadline(name, start_daemon, mode):
    start_daemon(1)
    set_switch(name, "e", Switch(mode))
    with Client.connect(name, None, engine_name="e") as client:
        request = client.open(TEXT, suffix("team"))
        freeze(worker := worker_pids(name)[0])
        try:
            for token in TEXT * 20:  # More than the rings hold.
                assert client.propose([request], [[token]], 8).tolist() == [[]]
        finally:
            thaw(worker)
        assert (read_status(name).timeouts, read_status(name).misses) == (0, 0)
        set_switch(name, "e", Switch("on"))
        assert client.propose([request], [TEXT[:5]], 8).tolist() == [TEXT[5:13]]


def test_the_switch_outlasts_a_restart_and_an_engine_that_is_off_finds_the_new_daemon(
    name, start_daemon, tmp_path
):
    supervisor = start_daemon(1, state_dir=str(tmp_path))
    with Client.connect(name, 5000, engine_name="é/x") as client:
        assert engine_set(name, "é/x", "--mode", "off", "--max-draft-tokens", "2").stderr == ""
        supervisor.kill()
        supervisor.wait()
        start_daemon(1, state_dir=str(tmp_path))
        assert read_status(name).switches == {"é/x": {"mode": "off", "max_draft_tokens": 2}}
        wait_until(lambda: draft(client) == [] and read_status(name).clients)
        assert draft(client) == []
        engine_set(name, "é/x", "--mode", "on")
        assert draft(client) == TEXT[20:28]


@pytest.mark.parametrize("text", ["{", "[]", '{"e": {"mode": "of"}}', '{"e": 1}'])
def test_a_damaged_file_of_switches_stops_the_start_and_is_kept(start_daemon, tmp_path, text):
    (tmp_path / "engines.json").write_text(text)
    with pytest.raises(DaemonError, match=r"cannot read the engines' switches in .*engines\.json"):
        start_daemon(1, state_dir=str(tmp_path))
    assert (tmp_path / "engines.json").read_text() == text


def test_a_switch_that_cannot_be_saved_acts_and_says_so(name, start_daemon, tmp_path):
    start_daemon(1, state_dir=str(tmp_path))
    (tmp_path / "engines.json").mkdir()
    result = engine_set(name, "e", "--mode", "off", check=False)
    assert (result.returncode, "would not outlast a restart" in result.stderr) == (1, True)
    assert read_status(name).switches["e"]["mode"] == "off"
    (tmp_path / "engines.json").rmdir()
    engine_set(name, "e", "--mode", "off")
    stop_daemon(name)
    assert json.loads((tmp_path / "engines.json").read_text())["e"]["mode"] == "off"


def test_one_switch_too_many_is_refused_until_another_is_reset(name, start_daemon):
    start_daemon(1)
    for number in range(SWITCHES_MAX):
        set_switch(name, str(number), Switch("off"))
    with pytest.raises(DaemonError, match="which is the limit"):
        set_switch(name, "more", Switch("off"))
    set_switch(name, "7", None)
    set_switch(name, "more", Switch("shadow"))
    assert len(read_status(name).switches) == SWITCHES_MAX


def shadow(client, name, options, prompt, response, each):
    """Decode without drafts, and let the worker catch up after `each` tokens."""
    request = client.open(prompt, options)
    for position, token in enumerate(response):
        assert client.propose([request], [[token]], 8).tolist() == [[]]
        if position % each == 0 or position == len(response) - 1:
            lane = client._attachment.state.owner.lanes[0]
            wait_until(lambda lane=lane: read_status(name).workers[0].drafts >= lane.shadow_asks)
    client.finish(request)


@pytest.mark.parametrize("each", [1, 50], ids=["in time", "late"])
def test_shadow_mode_counts_what_speculation_accepts_however_late_the_drafts(
    name, start_daemon, each
):
    start_daemon(1)
    rng = random.Random(0)
    prompt, response = forked_text(rng, 100), forked_text(rng, 200)
    set_switch(name, "e", Switch("shadow"))
    with Client.connect(name, None, engine_name="e") as client:
        shadow(client, name, suffix("one"), prompt, response, each)
        status = json.loads(ngramd("status", "--json", "--name", name).stdout)
        counted = status["by_engine"]["e"]["shadow_accepted_tokens"]
        assert status["by_namespace"]["one"]["shadow_accepted_tokens"] == counted
        assert (status["drafted_tokens"], status["accepted_tokens"]) == (0, 0)
        set_switch(name, "e", Switch("on"))
        _, accepted = decode(client, suffix("two"), prompt, response)
    assert counted == pytest.approx(accepted, rel=0.04)
    assert accepted > 80


@pytest.mark.parametrize("tree", [False, True])
def test_shadow_mode_stores_responses_and_counts_a_copy_exactly(name, start_daemon, tree):
    start_daemon(1)
    set_switch(name, "e", Switch("shadow"))
    with Client.connect(name, None, engine_name="e") as client:
        shadow(client, name, suffix("team", tree=tree), TEXT + TEXT[:20], TEXT[20:111], 10)
        assert read_status(name).by_engine["e"].shadow_accepted_tokens == 80
        set_switch(name, "e", None)
        assert knows(client, "team", TEXT[20:])
