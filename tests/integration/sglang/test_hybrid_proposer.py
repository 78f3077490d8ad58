"""What the hybrid makes of SGLang's requests, with and without overlap."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ngramd.shm
from ngramd.integration.sglang import flags
from ngramd.shm.admin.control import read_status
from tests.distributed.ranks import gather, run_scenarios
from tests.integration.sglang.head_scheduler import (
    CEILING,
    CONTEXT_LEN,
    HEAD_LEN,
    VERIFIER,
    Req,
    Scheduler,
    draft_by_head,
    slots_of,
)
from tests.integration.sglang.test_proposer import TEAM, await_corpus
from tests.support.processes import run_ranks, wait_until
from tests.support.stand_in_scheduler import EOS
from tests.support.stand_in_stream import StandInStreams
from tests.support.suffix_traffic import draft_after, novel_text

RESPONSE = novel_text(61)
BY_HEAD_ALONE, FEW = 30, 12  # Steps.


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def new_scheduler(request, name):
    def new(**options):
        scheduler = Scheduler(request.param, name=name, **{"namespace": "team"} | options)
        schedulers.callback(scheduler.proposer.close)
        return scheduler

    with contextlib.ExitStack() as schedulers:
        yield new


@pytest.fixture
def scheduler(start_daemon, new_scheduler):
    start_daemon(1)
    return new_scheduler()


def count_steps(scheduler, extras=None, prompt=(5, 6), **options):
    request = Req("same id", list(prompt), RESPONSE, extras, **options)
    scheduler.run(request)
    return request.steps


def is_helped(scheduler, *arguments, **options):
    steps = count_steps(scheduler, *arguments, **options)
    assert steps <= FEW or steps >= BY_HEAD_ALONE
    return steps <= FEW


def predicted(rid, seed, **options):
    response = novel_text(200, seed)
    return Req(rid, [5, 6], response, {"ngramd_prediction": response}, **options)


def drafts_in_full(scheduler):
    """Run a step, and return whether every request had a whole draft that was right."""
    expected = [request.still_to_come[:CEILING] for request in scheduler.running]
    return scheduler.decode() == expected


def start(scheduler, *requests):
    scheduler.prefill(*requests)
    for _ in range(4):
        scheduler.decode()
    assert drafts_in_full(scheduler)


@pytest.mark.parametrize("end", [[], [EOS]])
def test_a_response_is_stored_whole_and_once(scheduler, name, end):
    sampling = {"max_new_tokens": 1000} if end else {}
    for _ in range(2):
        scheduler.run(Req("same id", [5, 6], RESPONSE + end, **sampling))
    await_corpus(name, [(TEAM, 2, 2 * len(RESPONSE + end))])


def test_namespaces_a_base_and_a_limit_apply(scheduler, new_scheduler):
    assert [is_helped(scheduler) for _ in range(2)] == [False, True]
    assert not is_helped(scheduler, {"ngramd_namespace": "ada"})
    assert not is_helped(scheduler, {"ngramd_max_draft_tokens": 0})
    assert not is_helped(new_scheduler(namespace="other"))
    assert is_helped(new_scheduler(namespace="third", base_namespace="team"))


def test_the_daemon_counts_the_heads_tokens_apart(scheduler, name):
    def count_accepted():
        usage = read_status(name).by_engine["sglang"]
        return usage.head_accepted_tokens, usage.accepted_tokens - usage.head_accepted_tokens

    start(scheduler, request := predicted("a", 1))
    scheduler.decode()
    by_head, by_us = count_accepted()
    for _ in range(10):
        assert drafts_in_full(scheduler)
    assert count_accepted() == (by_head + 10, by_us + 10 * (CEILING - 1))
    assert not request.finished()


@pytest.mark.parametrize("mode", [None, "shadow", "off"])
def test_with_no_daemon_or_unless_it_is_on_the_head_drafts_alone(start_daemon, new_scheduler, mode):
    if mode:
        start_daemon(1)
    scheduler = new_scheduler(min_confidence="auto", mode=mode)
    scheduler.prefill(request := predicted("a", 1))
    for _ in range(20):
        expected = [draft_by_head(request)]
        assert scheduler.decode() == expected


@pytest.mark.parametrize("is_mixed", [False, True])
def test_requests_keep_their_drafts_while_others_are_prefilled(scheduler, name, is_mixed):
    start(scheduler, predicted("a", 1), predicted("b", 2, padding=40))
    for number in range(3):
        scheduler.prefill(Req(f"short {number}", [5], [9]), is_mixed=is_mixed)
    scheduler.decode()
    assert drafts_in_full(scheduler)
    scheduler.run()
    await_corpus(name, [(TEAM, 5, 403)])


def test_a_retracted_request_goes_on_in_another_slot(scheduler, name):
    start(scheduler, first := predicted("a", 1, padding=3), second := predicted("b", 2))
    for request in first, second:
        scheduler.retract(request)
    scheduler.prefill(first, second)
    assert drafts_in_full(scheduler)
    scheduler.run()
    await_corpus(name, [(TEAM, 2, 400)])


def test_a_request_that_another_server_prefilled_gets_nothing_of_its_slots_last_user(
    scheduler, name
):
    scheduler.run(Req("private", [5, 6], [8], {"ngramd_namespace": ""}))
    request = Req("a", [5, 6], RESPONSE)
    request.output_ids.append(RESPONSE[0])
    scheduler.admit(request)
    scheduler.run()
    await_corpus(name, [(TEAM, 1, len(RESPONSE))])
    with ngramd.shm.Client.connect(name, deadline_ms=None) as client:
        assert draft_after(client, TEAM, RESPONSE[:1])[:1] == RESPONSE[1:2]


def test_a_request_recovers_from_a_look_up_that_failed(scheduler, name, caplog):
    start(scheduler, request := predicted("a", 1))
    with mock.patch.object(scheduler.proposer._steps, "step", side_effect=RuntimeError("broken")):
        expected = [draft_by_head(request)]
        assert scheduler.decode() == expected
    assert "broken" in caplog.text
    scheduler.decode()
    assert drafts_in_full(scheduler)
    scheduler.run()
    await_corpus(name, [(TEAM, 1, 200)])


def test_an_aborted_request_ends_at_the_next_step(scheduler, name):
    start(scheduler, aborted := predicted("a", 1), predicted("b", 2))
    aborted.is_aborted = True
    scheduler.retract(aborted)
    assert drafts_in_full(scheduler)
    wait_until(lambda: read_status(name).workers[0].requests == 1)


@pytest.mark.parametrize("limits", [{"tokens_max": 16}, {"widths": {HEAD_LEN: 8, CEILING: 2}}])
def test_a_batch_with_no_room_or_no_graph_has_the_heads_width(start_daemon, new_scheduler, limits):
    start_daemon(1)
    scheduler = new_scheduler(verifier=VERIFIER._replace(**limits))
    for number in range(3):
        scheduler.prefill(predicted(str(number), number))
        scheduler.decode()
    assert scheduler.widths == [CEILING, CEILING, HEAD_LEN]


def test_no_wide_step_passes_the_contexts_end(scheduler):
    prompt = [5] * (CONTEXT_LEN - len(RESPONSE) - HEAD_LEN - 1)
    scheduler.prefill(request := Req("a", prompt, RESPONSE, {"ngramd_prediction": RESPONSE}))
    while scheduler.running:
        length = len(prompt) + len(request.sampled)
        assert (width := len(scheduler.decode()[0])) == HEAD_LEN or length + width <= CONTEXT_LEN
    assert (scheduler.widths[0], scheduler.widths[-1]) == (CEILING, HEAD_LEN)


def test_the_governor_widens_only_steps_that_gain(start_daemon, new_scheduler):
    start_daemon(1)
    scheduler = new_scheduler(min_confidence="auto")

    def find_wide_share(request):
        scheduler.prefill(request)
        scheduler.widths.clear()
        while scheduler.running:
            width = scheduler.widths[-1] if scheduler.widths else HEAD_LEN
            scheduler.proposer._core.client.assume_times(0.01 * (1 + 0.05 * width))
            scheduler.decode()
        return scheduler.widths.count(CEILING) / len(scheduler.widths)

    response = novel_text(1500)
    assert find_wide_share(Req("novel", [5, 6], response)) < 0.2
    assert find_wide_share(Req("again", [5, 6], response)) > 0.8


@pytest.fixture
def streams():
    with StandInStreams().running() as running:
        yield running


@pytest.fixture
def ahead(start_daemon, name, streams):
    """Its streams run behind the host. Any wait for one that is held fails the test."""
    start_daemon(1)
    scheduler = Scheduler(True, name=name)
    with contextlib.closing(scheduler.proposer):
        start(scheduler, predicted("a", 1))
        scheduler.proposer._is_governed = True  # So that it reads plans too.
        yield scheduler


def test_the_host_launches_a_step_while_the_device_has_not_begun_the_last(ahead, streams):
    release = streams.main.hold()
    (request,), drafts = ahead.running, torch.zeros(2, HEAD_LEN, dtype=torch.int64)
    for step in range(2):
        drafts[step] = ahead.draft([request])[0, :HEAD_LEN]
        tokens = request.still_to_come[: HEAD_LEN + 1]
        request.pending = request.pending + tokens
        sampled = torch.tensor(tokens), torch.tensor([len(tokens)])
        ahead.proposer.note_tokens([request], slots_of([request]), *sampled)
    release()
    assert drafts.tolist() == [request.sampled[-8:-5], request.sampled[-4:-1]]


def test_the_look_up_ends_while_the_head_still_runs(ahead, streams):
    (request,), proposer = ahead.running, ahead.proposer
    length = len(request.origin_input_ids) + len(request.sampled) - 1
    proposer.look_up([request], slots_of([request]), torch.tensor([length]), HEAD_LEN)
    end_head = streams.main.hold()
    wait_until(lambda: proposer._steps._asked.is_done)
    drafts = proposer.merge([request], torch.tensor([draft_by_head(request)]))
    end_head()
    assert drafts.tolist()[0][:HEAD_LEN] == request.still_to_come[:HEAD_LEN]


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"hybrid": 1}, "hybrid must be true or false"),
        ({"num_speculative_tokens": 257}, "num_speculative_tokens"),
        ({"tree": True}, "chains only"),
        ({"drafter": "ngram"}, "needs confidences"),
        ({"min_confidence": 0.1}, "give num_speculative_tokens too"),
        ({"wrokers": 1}, "Did you mean 'workers'?"),
    ],
)
def test_a_bad_option_is_refused_by_name(monkeypatch, options, fault):
    for variable, value in flags.environment({"hybrid": True} | options).items():
        monkeypatch.setenv(variable, value)
    assert flags.wants_hybrid()
    with pytest.raises(ValueError, match=flags.OPTIONS_VARIABLE) as refusal:
        flags.read_hybrid_options()
    assert fault in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "is_wanted"),
    [("", False), ('{"hybrid": false}', False), ("[", False), ("[1]", False), ("{hybrid", True)],
)
def test_other_engines_are_left_alone_unless_the_options_name_it(monkeypatch, text, is_wanted):
    monkeypatch.setenv(flags.OPTIONS_VARIABLE, text)
    assert flags.wants_hybrid() == is_wanted


def every_rank_gets_rank_0s_drafts_and_widths_and_its_faults():
    scheduler = Scheduler(True, dist.group.WORLD, min_confidence="auto")
    with contextlib.closing(scheduler.proposer):
        scheduler.prefill(request := predicted("a", 1))
        is_leader = dist.get_rank() == 0
        steps = scheduler.proposer._steps if is_leader else mock.Mock()
        with mock.patch.object(steps, "read_width", side_effect=[CEILING, 0, CEILING, CEILING]):
            drafts = [scheduler.decode() for _ in range(3)]
            with mock.patch.object(steps, "merge", side_effect=RuntimeError("broken")):
                expected = [draft_by_head(request)]
                assert scheduler.decode() == expected
        assert scheduler.widths == [CEILING, HEAD_LEN, CEILING, HEAD_LEN]
        assert gather(drafts) == [drafts] * dist.get_world_size()
        assert set(drafts[2][0]) <= set(request.response)
        assert ("numba" in sys.modules) == is_leader


def test_two_ranks_agree_and_only_the_first_loads_the_client():
    assert "its_faults" in run_ranks(2, "tests.integration.sglang.test_hybrid_proposer").stdout


if __name__ == "__main__":
    run_scenarios([every_rank_gets_rank_0s_drafts_and_widths_and_its_faults])
