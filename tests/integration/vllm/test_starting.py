"""Engines and daemons start in any order, and the log says what each engine has."""

import contextlib
import logging
import os
import secrets

import pytest

from ngramd.integration.core import attaching
from ngramd.shm import DaemonError
from ngramd.shm.admin.control import is_usable, read_status
from ngramd.shm.segment import file as segment_file
from tests.support.processes import has_ended, kill, segments, wait_until
from tests.support.stand_in_engines import LOOKUP, V1Engine, V2Engine, new_config


@pytest.fixture(params=[V1Engine, V2Engine])
def new_engine(request, name, monkeypatch, caplog):
    def build(instance_id=None, **options):
        config = new_config(**options)
        config.instance_id = instance_id
        return engines.enter_context(contextlib.closing(request.param(config)))

    monkeypatch.setattr(attaching, "DEFAULT_NAME", name)
    caplog.set_level(logging.INFO)
    with contextlib.ExitStack() as engines:
        yield build


def drafts(engine):
    engine.add("asking", [1, 2, 3])
    (draft,) = engine.step(asking=[1])
    engine.finish("asking")
    return draft[:2] == [2, 3]


@pytest.mark.parametrize("deadline_ms", [None, 500])
def test_an_engine_serves_before_its_daemon_starts_and_attaches_when_it_does(
    new_engine, name, start_daemon, caplog, deadline_ms
):
    engine = new_engine(name=name, deadline_ms=deadline_ms, **LOOKUP)
    engine.add("early", [4, 5, 6])
    assert engine.step(early=[4])[0][:1] != [5]
    assert not any(drafts(engine) for _ in range(3))
    (complaint,) = (one.message for one in caplog.records if one.levelno > logging.INFO)
    assert f"drafts nothing until its daemon runs: `ngramd start --name {name}`" in complaint
    start_daemon(1)
    wait_until(lambda: drafts(engine))
    assert engine.step(early=[5])[0][:3] == [6, 4, 5]
    assert f"attached to the daemon '{name}', which has started" in caplog.text


@pytest.mark.parametrize("is_named", [True, False])
def test_require_daemon_refuses_to_start_without_it(new_engine, name, start_daemon, is_named):
    options = {"name": name if is_named else None, "require_daemon": True, **LOOKUP}
    with pytest.raises(DaemonError, match=f"ngramd start --name {name}"):
        new_engine(**options)
    start_daemon(1)
    assert drafts(new_engine(**options))


def test_with_no_name_it_takes_the_default_daemon_or_else_a_private_one(
    new_engine, name, start_daemon, caplog
):
    ours = f"private-{os.getpid()}-"
    before = segments(ours)
    alone = new_engine(workers=1)
    (private,) = (file.removeprefix("ngramd-") for file in segments(ours) - before)
    assert f"corpus ends with it: no daemon named '{name}' is running" in caplog.text
    assert f"started a private daemon '{private}'" in caplog.text
    status = read_status(private)
    assert len(status.workers) == 1
    alone.close()
    assert has_ended(status.pid)

    start_daemon(1)
    replicas = [new_engine(), new_engine()]
    assert f"attached to the running daemon '{name}'" in caplog.text
    assert len(read_status(name).clients) == len(replicas)


def test_a_default_daemon_that_it_may_not_use_is_a_warning_and_a_named_one_an_error(
    new_engine, name, start_daemon, caplog, monkeypatch
):
    def check_trust(asked, _locks):
        if asked == name:
            raise DaemonError("it belongs to another user")

    start_daemon(1)
    monkeypatch.setattr(segment_file, "check_trust", check_trust)
    assert drafts(new_engine(workers=1, **LOOKUP))
    (warning,) = (one.message for one in caplog.records if one.levelno == logging.WARNING)
    assert "falls back to a daemon of this engine's own" in warning
    assert warning.endswith("it belongs to another user")
    with pytest.raises(DaemonError, match="another user"):
        new_engine(name=name)


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"namespace": "team"}, "shares responses in the namespace 'team@"),
        ({}, "shares nothing between requests"),
        ({"drafter": "ngram"}, "shares nothing: the ngram drafter cannot"),
    ],
)
def test_the_log_says_what_is_shared(new_engine, daemon, caplog, options, line):
    new_engine(name=daemon.name, **options)
    assert line in caplog.text


def test_the_replicas_of_one_server_share_a_private_daemon_whichever_ends_first(new_engine, caplog):
    server, before = secrets.token_hex(8), segments("private-vllm-")
    first, second = (new_engine(f"{server}_dp{n}", workers=1, **LOOKUP) for n in range(2))
    shared = first_private(caplog)
    assert f"shares the private daemon '{shared}'" in caplog.text
    assert len(read_status(shared).clients) == 2
    new_engine(secrets.token_hex(8), workers=1).close()
    assert len(read_status(shared).clients) == 2

    kill(pid := read_status(shared).pid)  # Both then start one, and one of them wins.
    wait_until(lambda: is_replaced(shared, pid))
    wait_until(lambda: drafts(first) and drafts(second))
    first.close()
    wait_until(lambda: drafts(second))
    second.close()
    wait_until(lambda: f"ngramd-{shared}" not in segments() - before)
    assert "cannot start again" not in caplog.text


def is_replaced(name, pid):
    try:
        return is_usable(name) and read_status(name).pid != pid
    except DaemonError:  # A killed daemon may end between the two calls.
        return False


def first_private(caplog):
    return next(one.args[0] for one in caplog.records if "started a private" in one.msg)
