"""The V1 adapter under a stand-in runner that is rougher with its rows than vLLM."""

import contextlib
import random
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from ngramd.integration import VllmProposer
from ngramd.integration.distributed.broadcast import DraftBroadcast
from ngramd.shm import DraftOptions
from ngramd.shm.admin.control import read_status
from tests.support.oracle import oracle_draft
from tests.support.processes import freeze, thaw, wait_until, worker_pids
from tests.support.stand_in_engines import LOOKUP, MAX_MODEL_LEN, ROWS, K, V1Engine, new_config

OPTIONS = DraftOptions(**LOOKUP, max_model_len=MAX_MODEL_LEN, vocab_size=1 << 17)


@pytest.fixture
def new_engine():
    with contextlib.ExitStack() as engines:
        yield lambda **options: engines.enter_context(
            contextlib.closing(V1Engine(new_config(**LOOKUP, **options)))
        )


def open_requests(name):
    return sum(worker.requests for worker in read_status(name).workers)


@pytest.mark.parametrize("seed", range(4))
def test_drafts_are_the_oracles_however_rows_and_requests_change(new_engine, daemon, seed):
    rng = random.Random(seed)
    engine = new_engine(name=daemon.name)
    shared_prompt = rng.choices(range(3), k=20)
    batch = ["a"]
    for _ in range(600):
        batch = rng.choice([batch, rng.sample("abcdefgh", rng.randint(1, ROWS))])
        for request_id in batch:
            history = engine.histories.get(request_id)
            event = rng.choice(["reuse id", "skipped step", "rewind", "stream", *["none"] * 20])
            if history is None or len(history) > MAX_MODEL_LEN - 8 or event == "reuse id":
                # Often as long as its predecessor, and with the same last tokens.
                twin = history and len(history) < 50 and [rng.randrange(3), *history[1:]]
                engine.add(request_id, twin or shared_prompt)
            elif event == "skipped step":
                history += rng.choices(range(3), k=2)
            elif event == "rewind" and len(history) > engine.requests[request_id].num_prompt_tokens:
                history.pop()
            elif event == "stream":  # The last sampled token gives way to the new input.
                history[-1] += 1
                engine.requests[request_id].num_prompt_tokens += 1
                engine.input_batch.req_ids = []
        sampled = {name: rng.choices(range(3), k=rng.choice([0, 1, 1, 2, 6])) for name in batch}
        assert engine.step(**sampled) == [
            oracle_draft(engine.histories[name], OPTIONS, K) if new_tokens else []
            for name, new_tokens in sampled.items()
        ]


def test_a_request_ends_when_the_runner_drops_it_even_in_an_idle_engine(new_engine, daemon):
    engine = new_engine(name=daemon.name)
    for request_id in "abc":
        engine.add(request_id, [1, 2, 3])
    engine.step(a=[1], b=[1], c=[])
    engine.step(a=[2])  # The others are preempted, and stay open.
    wait_until(lambda: open_requests(daemon.name) == 3)
    engine.requests.clear()
    wait_until(lambda: open_requests(daemon.name) == 0)


def test_no_draft_comes_from_under_embeddings_or_from_past_the_vocabulary(new_engine, daemon):
    engine = new_engine(name=daemon.name)
    engine.add("embedded", [7, 8, 9], prompt_token_ids=None)
    engine.add("mixed", [7, 8, 9], prompt_is_token_ids=[True, True, False])
    engine.add("image", [7, 8, 1 << 17, 9])
    assert engine.step(embedded=[7], mixed=[7], image=[7]) == [[], [8], [8]]


def test_a_row_at_max_model_len_gets_no_draft(new_engine, daemon):
    engine = new_engine(name=daemon.name)
    engine.add("a", [1, 2] * (MAX_MODEL_LEN // 2 - 1))
    assert [engine.step(a=[1]), engine.step(a=[2])] == [[[2]], [[]]]


def test_no_failure_reaches_the_engine_and_drafting_comes_back(
    new_engine, name, start_daemon, caplog
):
    supervisor = start_daemon(1)
    engine = new_engine(name=name)
    engine.add("a", [1, 2, 3])
    engine.add("b", [4, 5, 6])
    assert engine.step(a=[1], b=[4]) == [[2, 3, 1], [5, 6, 4]]
    assert engine.step(a=[2], b=[-1, 5]) == [[], []]  # The client refuses the whole step.
    assert engine.step(a=[3]) == [[1, 2, 3]]
    supervisor.terminate()
    supervisor.wait()
    assert engine.step(a=[1]) == engine.step(a=[2]) == [[]]
    start_daemon(1)
    assert engine.step(a=[3]) == [[1, 2, 3]]
    assert "has no drafts" in caplog.text


@pytest.mark.parametrize(
    ("backend", "k", "sampled", "broadcasts"),
    [
        ("external_launcher", K, [1], 1),
        ("external_launcher", K, [], 0),
        ("external_launcher", 0, [1], 0),
        ("ray", K, [1], 0),
        ("mp", K, [1], 0),
    ],
)
def test_it_broadcasts_only_drafts_that_another_scheduler_reads(
    daemon, monkeypatch, backend, k, sampled, broadcasts
):
    group = SimpleNamespace(cpu_group=SimpleNamespace(size=lambda: 1, rank=lambda: 0))
    monkeypatch.setitem(
        sys.modules, "vllm.distributed", SimpleNamespace(get_tp_group=lambda: group)
    )
    config = new_config(name=daemon.name, **LOOKUP)
    config.speculative_config.num_speculative_tokens_per_batch_size = [(1, 1, k)]
    vars(config.parallel_config).update(
        tensor_parallel_size=2, distributed_executor_backend=backend
    )
    scheduler_output = SimpleNamespace(num_spec_tokens_to_schedule=k)  # noqa: F841
    with (
        contextlib.closing(V1Engine(config)) as engine,
        patch.object(DraftBroadcast, "send") as send,
    ):
        engine.add("a", [1, 2, 3])
        assert engine.step(a=sampled) == [[2, 3, 1] if k and sampled else []]
    assert send.call_count == broadcasts


def test_a_step_that_wants_no_drafts_does_not_wait_for_the_daemon(new_engine, name, start_daemon):
    start_daemon(1)
    engine = new_engine(name=name)
    engine.add("a", [1, 2, 3])
    freeze(worker := worker_pids(name)[0])
    assert engine.step(a=[]) == [[]]
    engine.drafter._k_max = 0
    assert engine.step(a=[1]) == [[]]
    thaw(worker)
    assert read_status(name).timeouts == 0
    engine.drafter._k_max = K
    assert engine.step(a=[2]) == [[3, 1, 2]]


def test_by_default_it_learns_to_stop_drafting_when_drafts_are_expensive(daemon):
    rng, drafted = random.Random(0), []
    with contextlib.closing(V1Engine(new_config(name=daemon.name))) as engine:
        client, draft = engine.drafter._core.client, []
        for step in range(600):
            if step % 100 == 0:
                engine.add("a", rng.choices(range(4), k=50))
            client.assume_times(1 + len(draft))
            (draft,) = engine.step(a=[rng.randrange(4)])
            drafted.append(len(draft))
    assert sum(drafted[:10]) >= 10 > sum(drafted[-200:])


@pytest.mark.parametrize("trait", ["is_hybrid", "is_attention_free"])
def test_a_recurrent_model_is_refused(trait):
    config = new_config()
    setattr(config.model_config, trait, True)
    with pytest.raises(RuntimeError, match=r"39273.*Upgrade to vLLM 0\.34"):
        V1Engine(config)


def test_without_a_runner_it_names_the_fix():
    with pytest.raises(RuntimeError, match="ngramd vllm-config"):
        VllmProposer(new_config())
