"""The V2 adapter under a stand-in runner. tests/gpu runs these again on a GPU."""

import contextlib
import pickle
import random
from types import SimpleNamespace

import pytest
import torch

from ngramd.shm import DraftOptions
from ngramd.shm.admin.control import read_status
from ngramd.shm.client.engine_client import EngineClient
from tests.support.device_calls import STAND_IN
from tests.support.oracle import oracle_draft
from tests.support.processes import wait_until
from tests.support.stand_in_engines import (
    LOOKUP,
    MAX_MODEL_LEN,
    ROWS,
    K,
    V2Engine,
    has_drafts,
    new_config,
)


@pytest.fixture(params=[torch.device("cpu"), STAND_IN], ids=str)
def device(request):
    return request.param


@pytest.fixture
def new_engine(device, daemon):
    def build(is_adaptive=False, **options):
        config = new_config(name=daemon.name, **options)
        config.speculative_config.enable_adaptive_verification = is_adaptive
        return engines.enter_context(contextlib.closing(V2Engine(config, device)))

    with contextlib.ExitStack() as engines:
        yield build


def filled(draft, history):
    return draft + history[-1:] * (K - len(draft))


@pytest.mark.parametrize("seed", range(2))
def test_drafts_are_the_oracles_however_slots_and_requests_change(new_engine, daemon, seed):
    rng = random.Random(seed)
    engine = new_engine(**LOOKUP)
    histories, prompt_lens = {}, {}
    batch = ["a"]
    for _ in range(400):
        batch = rng.choice([batch, rng.sample("abcdef", rng.randint(1, ROWS))])
        for name in batch:
            history = histories.get(name)
            event = rng.choice(["end", "resume", "resume short", "stream", *["none"] * 12])
            if history is None or len(history) > MAX_MODEL_LEN - K - 1 or event == "end":
                engine.finish(name)
                histories[name] = history = rng.choices(range(3), k=rng.choice([1, 20]))
                prompt_lens[name] = len(history)
            elif event == "resume short" and len(history) > prompt_lens[name]:
                history.pop()  # A step that was in flight is thrown away.
            elif event == "stream":  # The last sampled token gives way to the new input.
                history[-1] += 1
                prompt_lens[name] = len(history)
            elif event == "none":
                continue
            engine.add(name, history, prompt_lens[name])
        sampled = {name: rng.choices(range(3), k=rng.choice([0, 1, 2, K + 1])) for name in batch}
        k = rng.choice([K, K, 2, 0])
        expected = []
        for name, new_tokens in sampled.items():
            histories[name] += new_tokens
            draft = oracle_draft(histories[name], DraftOptions(**LOOKUP, tie="latest"), k)
            expected.append(filled(draft if new_tokens else [], histories[name]))
        assert engine.step(k, **sampled) == (expected if has_drafts(k, sampled) else None)
    engine.speculator.reset_state()
    wait_until(lambda: not any(worker.requests for worker in read_status(daemon.name).workers))


def test_the_last_slot_can_fill_up(new_engine):
    engine = new_engine(**LOOKUP)
    engine.add("a", [0, *[1, 2, 3] * (MAX_MODEL_LEN // 3)])
    assert engine.slots["a"] == ROWS - 1
    assert engine.step(a=[1]) == [[2, 3, 1, 1, 1]]


def test_a_request_is_found_where_vllm_passes_only_its_slot(new_engine, caplog):
    engine = new_engine(**LOOKUP)
    add_request = engine.speculator.add_request
    engine.speculator.add_request = lambda slot, _data: add_request(slot)
    engine.add("a", [1, 2, 3])
    assert engine.step(a=[1]) == [[2, 3, 1, 1, 1]]
    add_request(0)  # Not from a runner that has the data.
    assert "Upgrade both" in caplog.text


def test_an_adapter_built_in_inference_mode_works_outside_it(new_engine):
    with torch.inference_mode():
        engine = new_engine(**LOOKUP)
        engine.add("a", [1, 2, 3])
        planned = engine.plan_step({"a": [1]})
        engine.sample(planned)
    assert engine.propose(planned).tolist() == [[2, 3, 1, 1, 1]]


def test_suffix_drafts_all_k_unless_told_to_stop_early(new_engine):
    prompt = [1, 2, 3, 4, 5, 6, 7, 8, 9]
    for options, expected in [({}, [2, 3, 4, 5, 6]), ({"min_confidence": 1}, [1] * K)]:
        engine = new_engine(**options)
        engine.add("a", prompt)
        assert engine.step(a=[1]) == [expected]


def test_adaptive_verification_gets_each_rows_confidences(new_engine, client):
    engine = new_engine(is_adaptive=True)
    prompt = [1, 2, 3, 4, 5, 6, 7, 8, 9]
    request = client.open(prompt, DraftOptions(drafter="suffix", min_confidence=0))
    (expected,) = client.propose([request], [[1]], 3).confidences.tolist()
    assert all(0 < confidence < 1 for confidence in expected)
    engine.add("a", prompt)
    engine.add("prefilling", prompt)
    engine.step(3, prefilling=[], a=[1])
    assert engine.speculator.enable_adaptive_verification
    confidences = engine.speculator.draft_token_confidence_probs
    assert confidences[1].tolist() == [*expected, 0, 0]
    # vLLM sizes the next step's budget by these, so a row with no draft must not show zeros.
    assert confidences[0].tolist() == pytest.approx([0.3] * K)


def test_a_history_that_is_shorter_than_the_longest_draft_is_read_whole(new_engine):
    engine = new_engine(**LOOKUP)
    for name in "abcde":
        engine.add(name, [7, 8, 9])
    engine.add("f", [1])
    assert engine.slots["f"] == 0
    assert engine.step(a=[7] * (K + 1), f=[2, 1])[1] == [2, 1, 1, 1, 1]


def test_a_governed_steps_output_has_a_length_for_each_request(new_engine):
    engine, prompt = new_engine(), [*range(10, 60), *range(10, 40)]
    engine.add("copies", prompt)
    engine.add("novel", [1])
    engine.add("limited", prompt, extra_args={"ngramd_max_draft_tokens": 2})
    engine.add("prefilling", prompt)
    engine.step(prefilling=[], copies=[40], novel=[99], limited=[40])
    assert engine.output.req_ids == ["prefilling", "copies", "novel", "limited"]
    assert pickle.loads(pickle.dumps(engine.output.req_ids)).plan.lengths == [0, K, 0, 2]
    engine.step(0, copies=[41])
    assert type(engine.output.req_ids) is list


def test_only_what_the_engine_verified_is_counted(device, name, start_daemon):
    start_daemon(1)
    with contextlib.closing(V2Engine(new_config(name=name), device)) as engine:
        engine.add("a", [*range(10, 60), *range(10, 40)])
        assert engine.step(a=[40]) == [[41, 42, 43, 44, 45]]
        engine.step(a=[41, 42, 43])  # Two positions were verified, and the third is the model's.
        status = read_status(name)
    assert (status.drafted_tokens, status.accepted_tokens) == (2, 2)


@pytest.mark.parametrize(
    "fault",
    [
        {"prefill_token_ids": None},
        {"prefill_token_ids": [1, 2**40]},
        {"prefill_token_ids": [[1], [2, 3]]},
        {"prompt_len": None},
        {"req_id": 7},
    ],
    ids=str,
)
def test_a_request_that_cannot_be_read_costs_only_its_own_drafts(new_engine, caplog, fault):
    engine = new_engine(**LOOKUP)
    engine.add("good", [4, 5, 6])
    add_request = engine.speculator.add_request
    engine.speculator.add_request = lambda slot, data: add_request(
        slot, SimpleNamespace(**vars(data) | fault)
    )
    engine.add("bad", [1, 2, 3])
    assert engine.step(bad=[1], good=[4]) == [[1] * K, [5, 6, 4, 4, 4]]
    assert "will not draft for a request" in caplog.text


def test_no_hook_raises_whatever_the_client_does(new_engine, monkeypatch):
    engine = new_engine(**LOOKUP)
    for request_id in "ab":
        engine.add(request_id, [1, 2, 3])
    with monkeypatch.context() as patches:
        for method in ("open", "resume", "queue_async_step", "flush", "finish"):
            patches.setattr(EngineClient, method, lambda *_arguments, **_options: 1 / 0)
        engine.add("c", [1, 2, 3])
        engine.add("b", [1, 2, 3], prompt_len=1)
        assert engine.step(a=[1], c=[1]) == [[0] * K] * 2
        engine.step(a=[])
        engine.finish("a")
        engine.speculator.reset_state()
    engine.add("d", [1, 2, 3])
    assert engine.step(d=[1]) == [[2, 3, 1, 1, 1]]


def test_a_history_that_went_out_of_sync_is_repaired_a_step_later(new_engine):
    engine = new_engine(**LOOKUP)
    engine.add("a", [1, 2, 3, 4, 5])
    engine.add("b", [6, 7, 8])
    engine.sample(engine.plan_step({"a": [1]}))  # With no call to the adapter.
    assert engine.step(a=[2], b=[6]) == [[2] * K, [7, 8, 6, 6, 6]]
    assert engine.step(a=[3]) == [[4, 5, 1, 2, 3]]
