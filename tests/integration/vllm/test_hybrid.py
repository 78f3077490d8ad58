"""The V2 adapter beside a draft head. tests/real_vllm has the same with real heads."""

import contextlib
import threading
from unittest import mock

import pytest
import torch

from ngramd.integration.core import merging
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.switches import Switch, set_switch
from tests.support.device_calls import STAND_IN
from tests.support.processes import freeze, thaw, unique_name, wait_until, worker_pids
from tests.support.stand_in_engines import HEAD_LEN, HybridEngine, K, new_config
from tests.support.stand_in_stream import StandInStreams

TEXT = list(range(100, 160))
HEAD = [[7, 8]]


@pytest.fixture
def new_engine():
    with contextlib.ExitStack() as engines:

        def build(*device, **options):
            engine = HybridEngine(new_config(**options), *device)
            return engines.enter_context(contextlib.closing(engine))

        yield build


def copying(engine, **options):
    engine.add("a", TEXT + TEXT[:30], **options)
    return engine


def test_a_sure_copy_overrules_the_head_and_is_verified_past_it(new_engine, daemon):
    engine = copying(new_engine(name=daemon.name))
    assert engine.step(HEAD, a=[130]) == [TEXT[31 : 31 + K]]
    assert engine.output.req_ids.plan.lengths[0] > HEAD_LEN


def assert_as_the_head_alone(engine):
    for token in TEXT[30:40]:
        assert engine.step(HEAD, a=[token])[0][:HEAD_LEN] == HEAD[0]
        plan = engine.output.req_ids.plan
        assert max(plan.lengths[0], plan.mixed_lengths[0]) <= HEAD_LEN
        assert plan.rest_steps == 0  # A rest would stop the head too.


def test_with_no_daemon_it_drafts_as_the_head_alone(new_engine, name):
    assert_as_the_head_alone(copying(new_engine(name=name)))


def test_so_it_does_with_a_late_daemon(new_engine, name, start_daemon):
    start_daemon(1)
    engine = copying(new_engine(name=name, deadline_ms=5))
    freeze(worker := worker_pids(name)[0])
    try:
        assert_as_the_head_alone(engine)
    finally:
        thaw(worker)


def test_and_for_a_request_with_a_limit_of_0(new_engine, daemon):
    limit = {"ngramd_max_draft_tokens": 0}
    assert_as_the_head_alone(copying(new_engine(name=daemon.name), extra_args=limit))


@pytest.mark.parametrize("mode", ["shadow", "off"])
def test_and_unless_it_is_on(new_engine, daemon, mode):
    engine = copying(new_engine(name=daemon.name, mode=mode, engine_name=(label := unique_name())))
    assert_as_the_head_alone(engine)
    set_switch(daemon.name, label, Switch("on"))
    assert engine.step(HEAD, a=[140]) == [TEXT[41 : 41 + K]]


def test_a_merge_that_fails_leaves_the_heads_draft(new_engine, daemon, caplog):
    engine = copying(new_engine(name=daemon.name))
    with mock.patch.object(merging, "merge_drafts", side_effect=RuntimeError("out of memory")):
        assert engine.step(HEAD, a=[130]) == [HEAD[0] + [0] * (K - HEAD_LEN)]
    assert "could not merge" in caplog.text
    assert engine.step(HEAD, a=[131]) == [TEXT[32 : 32 + K]]


def test_a_prediction_and_an_earlier_response_are_drafted_from(new_engine, daemon):
    engine = new_engine(name=daemon.name, namespace=unique_name())
    engine.add("a", [1, 2], extra_args={"ngramd_prediction": TEXT})
    for position in range(0, 50, 5):
        drafts = engine.step(HEAD, a=TEXT[position : position + 5])
    assert drafts == [TEXT[50:55]]
    engine.finish("a")
    engine.add("b", [1, 2])
    for position in range(0, 30, 5):
        drafts = engine.step(HEAD, b=TEXT[position : position + 5])
    assert drafts == [TEXT[30:35]]


def test_the_look_up_and_the_head_run_at_once_and_the_host_waits_for_neither(name, start_daemon):
    start_daemon(1)
    head, has_begun, may_end = torch.tensor([TEXT[31:33]]), threading.Event(), threading.Event()

    def run_head():
        device.main.call(has_begun.set)
        device.main.call(may_end.wait, 100)
        return head, None

    with (
        StandInStreams().running() as device,
        contextlib.closing(HybridEngine(new_config(name=name), STAND_IN)) as engine,
    ):
        planned, steps = copying(engine).plan_step({"a": [130]}), read_status(name).steps
        freeze(worker := worker_pids(name)[0])
        try:
            sample = device.main.hold()
            device.main.call(engine.sample, planned)
            drafts = engine.propose_beside(planned, run_head)  # A wait would fail the test.
            sample()
            assert has_begun.wait(100)
            assert read_status(name).steps == steps  # The head did not wait for the look-up,
            thaw(worker)
            wait_until(lambda: read_status(name).steps > steps)  # nor the look-up for the head.
        finally:
            thaw(worker)
            may_end.set()
        assert drafts.tolist() == [TEXT[31 : 31 + K]]
