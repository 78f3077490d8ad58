"""The V2 step on a stream that runs behind its host. tests/gpu has the same on a real one."""

import contextlib
import ctypes
import logging
from unittest import mock

import pytest
import torch

from benchmarks.support.stand_in_runner import new_vllm_config
from ngramd.integration.core import streams
from ngramd.shm.admin.control import read_status
from ngramd.shm.client.state import CALLS_MAX
from tests.support.async_engines import AheadEngine, BlockingEngine, decode
from tests.support.device_calls import STAND_IN
from tests.support.processes import freeze, has_ended, kill, thaw, wait_until, worker_pids
from tests.support.stand_in_engines import LOOKUP, K, V2Engine, new_config
from tests.support.stand_in_stream import StandInStream


@pytest.fixture
def stream():
    with StandInStream().running() as running:
        yield running


@pytest.fixture
def new_engine(stream):
    with contextlib.ExitStack() as engines:
        yield lambda **options: engines.enter_context(
            contextlib.closing(AheadEngine(new_config(**LOOKUP, **options), stream))
        )


def has_a_draft(rows):
    return any(len(set(row)) > 1 for row in rows or ())


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("steps", [4000, pytest.param(100_000, marks=pytest.mark.long)])
def test_its_drafts_are_the_blocking_paths_through_ends_preemptions_and_a_dead_daemon(
    name, start_daemon, steps
):
    deaths, dead_steps = (steps // 4, steps // 2), 50

    def run(engine):
        def on_step(step):
            if step in deaths or step - dead_steps in deaths:
                engine.drain()  # Or any step in flight could be the first to meet the change.
                stop() if supervisors else supervisors.append(start_daemon(1))

        with contextlib.closing(engine):
            return decode(engine, steps, on_step)

    def stop():
        supervisors[0].terminate()
        supervisors.pop().wait()

    supervisors = [start_daemon(1)]
    expected = run(
        BlockingEngine(new_config(name=name, namespace="n", min_confidence=0, stream_ordered=False))
    )
    stop()
    supervisors.append(start_daemon(1))
    with StandInStream().running() as stream:
        found = run(AheadEngine(new_config(name=name, namespace="n", min_confidence=0), stream))
    assert len(found) == len(expected) == steps
    assert [step for step in range(steps) if found[step] != expected[step]][:5] == []
    assert not any(map(has_a_draft, found[deaths[0] :][:dead_steps]))
    assert sum(map(has_a_draft, found[deaths[1] + dead_steps :])) > steps // 4


@pytest.mark.parametrize("deadline_ms", [None, 200])
def test_a_daemon_that_is_killed_under_steps_in_flight_is_replaced(
    new_engine, name, start_daemon, deadline_ms
):
    supervisor = start_daemon(1)
    engine = new_engine(name=name, deadline_ms=deadline_ms)
    engine.add("a", [1, 2, 3])
    engine.queue(a=[1])
    freeze(worker := worker_pids(name)[0])
    kill(supervisor.pid)
    wait_until(lambda: has_ended(worker))  # The kernel ends it with its parent.
    for token in (2, 3, 1):
        engine.queue(a=[token])
    assert engine.drafts == [[[token] * K] for token in (1, 2, 3)]
    start_daemon(1)

    def drafts_again():
        engine.queue(a=[2, 3, 1])
        engine.finish("a")
        engine.add("a", [1, 2, 3, 1])
        return engine.drafts[-1] == [[2, 3, 1, 1, 1]]

    wait_until(drafts_again)


def test_a_frozen_worker_holds_the_stream_only_until_the_deadline(
    new_engine, name, start_daemon, caplog
):
    start_daemon(1)
    engine = new_engine(name=name, deadline_ms=20)
    engine.add("a", [1, 2, 3])
    freeze(worker := worker_pids(name)[0])
    assert [engine.step(a=[1]), engine.step(a=[2])] == [[[1] * K], [[2] * K]]
    thaw(worker)
    assert "missed the deadline" in caplog.text


def test_the_last_finish_reaches_the_daemon_though_no_step_follows(new_engine, name, start_daemon):
    start_daemon(1)
    engine = new_engine(name=name)
    engine.add("a", [1, 2, 3])
    engine.step(a=[1])
    engine.queue(a=[2])
    engine.finish("a")
    assert read_status(name).workers[0].requests == 1
    engine.drain()
    wait_until(lambda: read_status(name).workers[0].requests == 0)


def test_an_async_step_that_finds_the_client_busy_gives_up_and_resyncs_later(new_engine, daemon):
    engine = new_engine(name=daemon.name, deadline_ms=500)
    owner = engine.speculator._core.client._state.owner
    engine.add("a", [1, 2, 3, 4, 5])
    owner.is_taken = 1
    assert engine.step(a=[1]) == [[1] * K]
    owner.is_taken = 0
    assert engine.step(a=[2]) == [[2] * K]
    assert engine.step(a=[3]) == [[4, 5, 1, 2, 3]]


@pytest.mark.parametrize("is_on_stream", [True, False])
def test_more_calls_than_the_queue_holds_can_follow_a_step(daemon, stream, is_on_stream):
    options = {"name": daemon.name, "deadline_ms": None, "stream_ordered": is_on_stream, **LOOKUP}
    with contextlib.closing(AheadEngine(new_vllm_config(options, K, 2, 20), stream)) as engine:
        engine.add("a", [1, 2, 3])
        engine.step(0, a=[1])
        for _ in range(CALLS_MAX):
            engine.add("b", [4])
        assert engine.step(a=[2]) == [[3, 1, 2, 2, 2]]


def test_the_blocking_path_waits_neither_for_a_k_of_0_nor_for_prefills(new_engine, daemon, caplog):
    caplog.set_level(logging.INFO)
    engine = new_engine(name=daemon.name, stream_ordered=False)
    assert "makes the host wait for each step's tokens: stream_ordered is false" in caplog.text
    engine.add("a", [1, 2, 3])
    engine.queue(a=[])
    engine.queue(0, a=[1])
    engine.queue(0, a=[2])
    assert engine.step(a=[3]) == [[1, 2, 3, 3, 3]]


def refuse(_stream, _function, _argument):
    raise OSError("error 801")


@pytest.mark.parametrize("fault", ["refuses", "never calls", "calls too early"])
def test_a_stream_that_fails_the_self_test_is_not_used(
    new_engine, daemon, stream, monkeypatch, caplog, fault
):
    def too_early(stream, function, argument):
        now = type("Now", (), {"call": lambda call, it: call(it)})
        StandInStream.launch(now, stream, function, argument)

    def find_launcher(_device):
        return {"refuses": refuse, "never calls": lambda *_: None}.get(fault, too_early)

    caplog.set_level(logging.INFO)
    with monkeypatch.context() as patches:
        patches.setattr(streams, "host_launcher", find_launcher)
        engine = new_engine(name=daemon.name)
    assert ("error 801" if fault == "refuses" else "self-test failed") in caplog.text
    engine.add("a", [1, 2, 3])
    assert engine.step(a=[1]) == [[2, 3, 1, 1, 1]]


@pytest.mark.parametrize("copy", ["up", "down"])
@pytest.mark.parametrize("fault", ["does not wait its turn", "blocks the host"])
def test_nor_is_one_whose_copies_are_right_only_by_luck(
    new_engine, daemon, stream, monkeypatch, caplog, copy, fault
):
    """Unless the stream is paused, this copy is always late enough to carry the right values."""

    def call(function, *arguments, **options):
        is_copy = function is torch.Tensor.copy_ and options.get("non_blocking")
        if not (is_copy and (arguments[0].dim() == 2) == (copy == "up")):
            return queue(function, *arguments, **options)
        if fault == "blocks the host" or not pause.called:
            stream.mark()()
        return function(*arguments, **options)

    queue, pause = stream.call, mock.Mock(wraps=streams.pause)
    caplog.set_level(logging.INFO)
    with monkeypatch.context() as patches:
        patches.setattr(stream, "call", call)
        patches.setattr(streams, "pause", pause)
        engine = new_engine(name=daemon.name)
    assert "self-test failed" in caplog.text
    engine.add("a", [1, 2, 3])
    assert engine.step(a=[1]) == [[2, 3, 1, 1, 1]]


@pytest.mark.parametrize("is_confidential", [False, True])
def test_confidential_computing_makes_the_host_wait(daemon, stream, caplog, is_confidential):
    caplog.set_level(logging.INFO)
    V2Engine(new_config(name=daemon.name), STAND_IN, is_confidential=is_confidential).close()
    assert ("tokens: under Confidential Computing" in caplog.text) == is_confidential
    assert ("drafts on the device's stream" in caplog.text) != is_confidential


def test_a_launch_that_fails_later_costs_no_draft(new_engine, daemon, caplog):
    engine = new_engine(name=daemon.name)
    engine.add("a", [1, 2, 3])
    engine.queue(a=[1])
    engine.speculator._async_steps._launch = refuse
    assert [engine.step(a=[2]), engine.step(a=[3])] == [[[3, 1, 2, 2, 2]], [[1, 2, 3, 3, 3]]]
    assert "wait from now on: error 801" in caplog.text


def test_a_step_with_no_drafts_runs_beside_the_stream_and_before_the_next(new_engine, daemon):
    engine, calls = new_engine(name=daemon.name), mock.Mock()
    ring = engine.speculator._async_steps
    launch, ring._side = ring._launch, calls.side
    ring._launch = lambda *arguments: (calls.launch(arguments[0]), launch(*arguments))
    engine.add("a", [1, 2, 3])
    with mock.patch.object(torch.cpu, "current_stream", return_value=calls.main):
        for k, token in [(0, 1), (K, 2), (K, 3)]:
            engine.queue(k, a=[token])
    assert calls.mock_calls == [
        mock.call.side.wait_stream(calls.main),
        mock.call.launch(calls.side),
        mock.call.main.wait_stream(calls.side),
        *[mock.call.launch(calls.main)] * 2,
    ]


@pytest.mark.parametrize(
    ("hip", "library", "function"),
    [(None, "libcuda.so.1", "cuLaunchHostFunc"), ("7.0", torch._C.__file__, "hipLaunchHostFunc")],
)
def test_each_vendors_host_function_is_used_and_checked(monkeypatch, hip, library, function):
    found = mock.Mock(side_effect=[0, 801])
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(ctypes, "CDLL", {library: {function: found}}.get)
    launch, stream = streams.host_launcher(torch.device("cuda")), mock.Mock(cuda_stream=7)
    launch(stream, 8, 9)
    found.assert_called_once_with(7, 8, 9)
    with pytest.raises(OSError, match=f"{function} gave the error 801"):
        launch(stream, 8, 9)


def test_a_cpu_has_no_stream():
    with pytest.raises(OSError, match="no CUDA stream"):
        streams.host_launcher(torch.device("cpu"))
