"""What the plug-in makes of SGLang's requests, with and without overlap."""

import contextlib
import gc
import random
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

import ngramd.shm
from ngramd.integration.core.namespaces import scope_namespace
from ngramd.integration.sglang.flags import OPTIONS_VARIABLE, read_options
from ngramd.shm.admin.control import read_status
from ngramd.shm.client.governor.verifier import Verifier
from tests.distributed.ranks import gather, run_scenarios
from tests.support.processes import mapped_segments, run_ranks, wait_until
from tests.support.stand_in_scheduler import EOS, NODES, VOCABULARY, Req, Scheduler
from tests.support.suffix_traffic import forked_text, knows, novel_text

TEAM = scope_namespace("team", VOCABULARY)
GOVERNED = Verifier({0: 4, 1: 4, 3: 2, 6: 1}, is_ragged=False, mixes_prefills=False, tokens_max=16)


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def scheduler(request, start_daemon, name):
    start_daemon(1)
    started = Scheduler(request.param, name=name, namespace="team")
    with contextlib.closing(started.proposer):
        yield started


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def governed(request, start_daemon, name):
    start_daemon(1)
    started = Scheduler(request.param, verifier=GOVERNED, name=name, namespace="team")
    with contextlib.closing(started.proposer):
        yield started


def dictating(scheduler, width, rest_steps=0):
    """Replace the governor's plan on rank 0."""
    if not scheduler.proposer._core.is_attached:
        return contextlib.nullcontext()
    plan = SimpleNamespace(width=width, rest_steps=rest_steps)
    return mock.patch.object(type(scheduler.proposer._core.client), "plan", plan)


def decode_width(scheduler):
    return scheduler.decode()[0].shape[1] - 1


def list_sizes(name):
    from tests.support import corpus  # It loads numba, which the other ranks must do without.

    return corpus.list_sizes(name)


def open_requests(name):
    return sum(worker.requests for worker in read_status(name).workers)


def await_corpus(name, expected):
    wait_until(lambda: open_requests(name) == 0)
    assert list_sizes(name) == expected


@pytest.mark.parametrize("end", [[], [EOS]])
def test_a_response_is_stored_whole_and_drafted_in_its_namespace_alone(scheduler, name, end):
    response = novel_text(60) + end
    sampling = {"max_new_tokens": 1000} if end else {}
    extras = None, None, {"ngramd_namespace": "ada"}, {"ngramd_namespace": ""}
    requests = [Req("same id", [5, 6], response, one, **sampling) for one in extras]
    for request in requests:
        scheduler.run(request)
    first, second, *apart = (request.steps for request in requests)
    assert second < first / 4
    assert apart == [first, first]
    ada = TEAM.replace("team", "team/ada")
    await_corpus(name, [(ada, 1, len(response)), (TEAM, 2, 2 * len(response))])


def test_only_requests_with_the_same_salt_and_extra_key_share(scheduler):
    def is_helped(**keys):
        request = Req("a", [5, 6], novel_text(60))
        vars(request).update(keys)
        scheduler.run(request)
        return request.steps < 30

    keys = [
        {"_user_cache_salt": salt, "extra_key": extra_key}
        for salt in (None, "a", "b", "ab")
        for extra_key in (None, "a", "b")
    ]
    assert not any(is_helped(**key) for key in keys)
    assert all(is_helped(**key) for key in keys)
    # SGLang appends an adapter's id to the key. In vLLM too, adapters share their responses.
    assert is_helped(_user_cache_salt="a", extra_key="adapter", lora_id="adapter")
    assert not is_helped(_user_cache_salt="a", extra_key="cadapter", lora_id="adapter")


def test_a_requests_own_limit_and_prediction_hold_beside_a_bad_one(scheduler, caplog):
    text, other = novel_text(80), novel_text(80, 1)
    predicted = Req("a", [5], other, {"ngramd_prediction": other, "thinking_budget": 3})
    limited = Req("b", text, text, {"ngramd_max_draft_tokens": 0})
    bad = Req("c", text, text, {"ngramd_namespace": 7.5})
    scheduler.run(predicted, limited, bad)
    assert max(predicted.steps, bad.steps) < 20 < 78 < limited.steps
    assert "ngramd_namespace must be a string" in caplog.text


def test_a_retracted_request_goes_on_where_it_was(scheduler, name):
    text = novel_text(90)
    request, other = Req("a", text, text), Req("b", [5], novel_text(30, 1))
    scheduler.prefill(request, other)
    for _ in range(3):
        scheduler.decode()
    scheduler.retract(request)
    scheduler.decode()
    scheduler.run(request)
    assert request.steps < 20
    wait_until(lambda: open_requests(name) == 0)
    assert sum(size.tokens for size in list_sizes(name)) == 90 + 30
    with ngramd.shm.Client.connect(name, None) as client:
        assert knows(client, TEAM, text)
        assert knows(client, TEAM, text[-20:])


def test_a_request_that_ended_after_its_batch_was_chosen_is_stored_once(scheduler, name):
    text = novel_text(100)
    scheduler.prefill(going_on := Req("a", text, text))
    scheduler.prefill(ended := Req("b", [5], novel_text(3, 1)))
    while not ended.finished():
        scheduler.decode()
    scheduler.running.append(ended)
    scheduler.run()
    assert going_on.steps < 22
    await_corpus(name, [(TEAM, 2, 103)])


def test_requests_whose_end_is_not_reported_are_closed(scheduler, name):
    scheduler.prefill(*(Req(rid, [5], novel_text(50)) for rid in "abc"), Req("d", [5], [6]))
    scheduler.decode()
    scheduler.decode()
    aborted, _, kept = scheduler.running
    aborted.is_aborted, scheduler.running = True, [kept]
    del _
    gc.collect()
    scheduler.decode()
    wait_until(lambda: open_requests(name) == 1)


def test_a_fault_costs_one_steps_drafts_and_the_roots_stay_right(scheduler, caplog):
    text = novel_text(100)
    scheduler.prefill(request := Req("a", text, text))
    scheduler.decode()
    with mock.patch.object(scheduler.proposer._core.client, "propose", side_effect=MemoryError):
        tokens, masks = scheduler.decode()
    assert not tokens[:, 1:].any()
    assert (masks == np.tri(NODES)).all()
    assert "ngramd has no drafts for this step" in caplog.text
    scheduler.run()
    assert request.steps < 22


def test_a_request_that_is_refused_leaves_the_others_their_trees(scheduler, caplog):
    text = novel_text(100)
    refused, served = Req("a", [1 << 40], text[:30]), Req("b", text, text)
    scheduler.run(refused, served)
    assert served.steps < 22 < refused.steps
    assert "will not draft for a request" in caplog.text


@pytest.mark.parametrize(("batch", "widest"), [(2, 6), (3, 3), (8, 1), (9, 0)])
def test_a_step_has_no_more_nodes_than_the_engine_has_room_for(governed, batch, widest):
    governed.prefill(*(Req(str(n), [5], novel_text(20, n)) for n in range(batch)))
    with dictating(governed, 6):
        assert decode_width(governed) == widest


def test_a_response_is_stored_whole_through_rests(governed, name):
    text = novel_text(90)
    with dictating(governed, 3, rest_steps=7):
        governed.prefill(Req("a", text, text))
        widths = [decode_width(governed) for _ in range(10)]
        governed.run(Req("b", [5], novel_text(30, 1)))
    assert widths == [3, *[0] * 7, 3, 0]
    await_corpus(name, [(TEAM, 2, 90 + 30)])
    with ngramd.shm.Client.connect(name, None) as client:
        assert knows(client, TEAM, text)
        assert knows(client, TEAM, text[-20:])


def test_the_governor_is_told_of_the_passes_that_have_ended(governed):
    client, told = governed.proposer._core.client, []

    def decode():
        with mock.patch.object(client, "describe_step", wraps=client.describe_step) as describe:
            governed.decode()
        told.append([call.args for call in describe.call_args_list])

    governed.prefill(*(Req(rid, [5, 6], novel_text(50)) for rid in "abc"))
    with dictating(governed, 3, rest_steps=3):
        decode()
        decode()
        governed.prefill(Req("d", [5] * 10, novel_text(50)))
        for _ in range(3):
            decode()
    first, drafted, plain = (0, 0, 6, False), (3, 9, 0, True), (4, 0, 0, False)
    if governed.overlap:  # In a rest, the last pass is still running.
        rest = [[(0, 0, 0, False)], [drafted, (3, 0, 0, False)], [(0, 0, 10, False)], [plain] * 2]
    else:
        rest = [[drafted], [(3, 0, 10, False)], [plain], [plain]]
    assert told == [[first], *rest]


@pytest.mark.parametrize(
    ("given", "can_verify_trees", "tree"),
    [
        ("", True, True),
        ('{"tree": null}', True, True),
        ('{"tree": false}', True, False),
        ('{"drafter": "ngram"}', True, False),
        ('{"drafter": "ngram"}', False, False),
        ("{}", False, False),
        ('{"tree": true}', False, False),
    ],
)
def test_it_drafts_trees_where_they_can_be_verified(monkeypatch, given, can_verify_trees, tree):
    monkeypatch.setenv(OPTIONS_VARIABLE, given)
    assert read_options(can_verify_trees).draft.tree is tree


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("namespace=team", "NGRAMD_SGLANG_OPTIONS are not JSON"),
        ("[]", "expected a JSON object"),
        ('{"namspace": "a"}', "Did you mean 'namespace'"),
        ('{"tree": "yes"}', "tree must be true or false"),
        ('{"stream_ordered": true}', "stream_ordered is for vLLM"),
    ],
)
def test_an_invalid_option_is_named(monkeypatch, given, cause):
    monkeypatch.setenv(OPTIONS_VARIABLE, given)
    with pytest.raises(ValueError, match=cause):
        read_options(can_verify_trees=True)


def every_rank_gets_rank_0s_trees_in_one_broadcast():
    rng, scheduler = random.Random(0), Scheduler(overlap=True, group=dist.group.WORLD)
    texts = [forked_text(rng, 300 + 20 * number) for number in range(4)]
    requests = [Req(str(n), t[:200], t[200:], ignore_eos=True) for n, t in enumerate(texts)]
    scheduler.prefill(*requests)
    while scheduler.running:
        with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
            trees = [part.tolist() for part in scheduler.decode()]
        assert broadcast.call_count == 1
        assert gather(trees) == [trees] * dist.get_world_size()
    assert all(request.steps < len(request.response) / 2 for request in requests)
    is_leader = dist.get_rank() == 0
    assert (bool(mapped_segments()), "numba" in sys.modules) == (is_leader, is_leader)
    scheduler.proposer.close()


def every_rank_follows_rank_0s_plan_and_its_faults():
    scheduler, text = Scheduler(True, dist.group.WORLD, GOVERNED), novel_text(200)
    scheduler.prefill(Req("a", text, text))
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        with dictating(scheduler, 3, rest_steps=2):
            assert [decode_width(scheduler) for _ in range(6)] == [3, 0, 0] * 2
        assert broadcast.call_count == 2
    with mock.patch.object(scheduler.proposer._core, "draft", side_effect=MemoryError):
        assert decode_width(scheduler) == 0
    widths = [decode_width(scheduler) for _ in range(20)]
    assert gather(widths) == [widths] * dist.get_world_size()
    scheduler.proposer.close()


def test_three_ranks_agree_and_only_the_first_loads_the_client():
    printed = run_ranks(3, "tests.integration.sglang.test_proposer").stdout
    assert "one_broadcast" in printed
    assert "its_faults" in printed


if __name__ == "__main__":
    run_scenarios(
        [
            every_rank_gets_rank_0s_trees_in_one_broadcast,
            every_rank_follows_rank_0s_plan_and_its_faults,
        ]
    )
