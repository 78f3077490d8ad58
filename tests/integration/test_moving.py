"""An engine that started before the default daemon moves to it, and brings its responses."""

import contextlib
import gc
import itertools
import logging
import secrets
import threading

import pytest

from ngramd.integration.core import attaching, moving
from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.control import find_problems, read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from ngramd.shm.admin.discovery import find_daemons
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.log import logger
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import MAILBOX_LOCK_BYTE
from tests.support.async_engines import AheadEngine
from tests.support.corpus import held, load, namespace_info
from tests.support.processes import freeze, thaw, wait_until
from tests.support.stand_in_engines import LOOKUP, K, V1Engine, new_config
from tests.support.stand_in_scheduler import Req, Scheduler
from tests.support.stand_in_stream import StandInStream
from tests.support.suffix_traffic import novel_text, respond, suffix

pytestmark = pytest.mark.usefixtures("shm_dir")


@pytest.fixture(autouse=True)
def _default_is_the_tests_daemon(name, monkeypatch, caplog):
    monkeypatch.setattr(attaching, "DEFAULT_NAME", name)
    monkeypatch.setattr(moving, "_POLL_S", 0.02)
    caplog.set_level(logging.INFO)


@pytest.fixture
def resources(shm_dir):
    with contextlib.ExitStack() as stack:
        yield stack


def replica_config(server, number):
    config = new_config(workers=1, **LOOKUP)
    config.instance_id = f"{server}_dp{number}"
    return config


def tokens_held(name):
    return sorted(list(response[-1]) for response in held(name))


def test_busy_and_idle_replicas_move_with_no_draft_lost_and_then_follow_the_daemon(
    name, start_daemon, resources, caplog
):
    server, stream = secrets.token_hex(8), resources.enter_context(StandInStream().running())
    v1, v2, _idle = (
        resources.enter_context(contextlib.closing(engine))
        for engine in (
            V1Engine(replica_config(server, 0)),
            AheadEngine(replica_config(server, 1), stream),
            V1Engine(replica_config(server, 2)),
        )
    )
    (fallback,) = find_daemons()
    cycle, steps = list(range(10, 20)), itertools.count()
    for engine in (v1, v2):
        engine.add("open all along", [1, 2, 3])
        engine.add("busy", cycle)

    def step():
        token = next(steps) % len(cycle)
        if token == 0:
            v2.drain()
            for engine in (v1, v2):
                engine.finish("busy")
                engine.add("busy", cycle * 2)
        expected = [(cycle * 2)[token + 1 :][:K]]
        v2.queue(busy=[cycle[token]])
        assert v1.step(busy=[cycle[token]]) == expected
        return expected

    starter = threading.Thread(target=start_daemon, args=[2])
    starter.start()
    resources.callback(starter.join)
    expected = []
    wait_until(lambda: expected.append(step()) or fallback not in find_daemons(), timeout_s=250)
    v2.drain()
    assert v2.drafts == expected
    assert find_daemons() == [name]
    assert len(read_status(name).clients) == 3
    assert [engine.step(**{"open all along": [1]})[0][:2] for engine in (v1, v2)] == [[2, 3]] * 2
    assert [one.message for one in caplog.records if one.levelno > logging.INFO] == []

    stop_daemon(name)
    assert v1.step(**{"open all along": [2]}) == [[]]
    assert find_daemons() == []
    start_daemon(1)
    assert v1.step(**{"open all along": [3]})[0][:2] == [1, 2]


def test_sglangs_responses_arrive_whole_and_once(name, start_daemon, resources):
    scheduler = Scheduler(overlap=True, namespace="ours", workers=1)
    resources.callback(scheduler.proposer.close)
    done, begun = novel_text(40), novel_text(40, 1)
    scheduler.run(Req("done", [5], done))
    scheduler.prefill(Req("begun", [6], begun))
    for _ in range(10):
        scheduler.decode()
    start_daemon(1)
    wait_until(lambda: find_daemons() == [name])
    scheduler.run()
    wait_until(lambda: tokens_held(name) == sorted([done, begun]))
    scheduler.run(again := Req("again", [5], done))
    assert again.steps < len(done) / 3


def test_a_hung_daemon_and_a_forgotten_open_response_each_hold_the_move_back(
    name, start_daemon, resources, caplog
):
    freeze(supervisor := start_daemon(1).pid)
    with contextlib.ExitStack() as frozen:
        frozen.callback(thaw, supervisor)
        fallback = resources.enter_context(PrivateDaemon(1))
        client = EngineClient.start(fallback.name, None, logger, None, needs_daemon=True)
        resources.enter_context(client)
        request = client.open([1], suffix("gone"))
        client.propose([request], [novel_text(30)], 1)
        respond(client, "kept", kept := novel_text(30, 1))
        wait_until(lambda: find_problems(name))
        resources.enter_context(moving.moving_to(name, client, fallback, logger))
        wait_until(lambda: "the supervisor has stalled" in caplog.text)
        forget_namespace(fallback.name, "gone")
    wait_until(lambda: "responses that a forget covers" in caplog.text)
    client.propose([request], [novel_text(30, 2)], 1)
    assert read_status(name).clients == []
    client.finish(request)
    wait_until(lambda: find_daemons() == [name])
    assert tokens_held(name) == [kept]


def test_a_hand_over_keeps_ages_and_undoes_no_forget(name, start_daemon, resources, monkeypatch):
    source = resources.enter_context(PrivateDaemon(1))
    names = "kept", "forgotten before", "forgotten at the source", "forgotten meanwhile"
    load(source.name, [(one, novel_text(20, seed)) for seed, one in enumerate(names)], age_s=600)
    load(source.name, [("expired", novel_text(20, 9))], age_s=7200)
    with Client.connect(source.name):
        assert moving.try_hand_over(source, name) is None
    with pytest.raises(DaemonError, match="no daemon named"):
        moving.try_hand_over(source, name)
    start_daemon(1, retention_s=3600)
    forget_namespace(name, "forgotten before")
    export, import_snapshot = moving.export_corpus, moving.import_snapshot

    def export_and_forget(daemon):
        yield from export(daemon)
        forget_namespace(daemon, "forgotten at the source")

    def forget_and_import(daemon, snapshot):
        forget_namespace(daemon, "forgotten meanwhile")
        with contextlib.closing(Segment.attach(source.name)) as caller:
            assert not caller.locks.try_lock(MAILBOX_LOCK_BYTE)
        return import_snapshot(daemon, snapshot)

    monkeypatch.setattr(moving, "export_corpus", export_and_forget)
    assert moving.try_hand_over(source, name) is None
    monkeypatch.setattr(moving, "export_corpus", export)
    monkeypatch.setattr(moving, "import_snapshot", forget_and_import)
    imported = moving.try_hand_over(source, name)
    assert (imported.responses, imported.forgotten, imported.expired) == (1, 2, 1)
    assert tokens_held(name) == [novel_text(20)]
    assert namespace_info(name, "kept").age_s >= 600
    assert find_daemons() == [name]


def test_an_engine_that_is_only_dropped_takes_its_daemon_and_a_dead_ones_segment_along(shm_dir):
    Segment.create("private-of-a-killed-container", 1).close()
    engine = V1Engine(new_config(workers=1))
    assert len(find_daemons()) == 1
    del engine
    wait_until(lambda: gc.collect() >= 0 and list(shm_dir.iterdir()) == [])
    assert "ngramd-move" not in {thread.name for thread in threading.enumerate()}
