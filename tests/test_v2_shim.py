"""The V2 shim under a stand-in runner. tests/gpu runs these again on a GPU."""

import functools
import random

import pytest
import torch

from benchmarks.gpu_runner import StandInV2Runner
from benchmarks.stand_in_runner import new_vllm_config
from ngramd.integration.shims.v2_proposer import V2Proposer
from ngramd.shm import DraftOptions
from ngramd.shm.control import read_status
from tests.device_calls import STAND_IN
from tests.oracle import oracle_draft
from tests.processes import wait_until

K = 5
ROWS = 6
MAX_MODEL_LEN = 64
LOOKUP = {"prompt_lookup_min": 1, "prompt_lookup_max": 6}


class Engine(StandInV2Runner):
    def step(self, k=None, **sampled):
        planned = self.plan_step(sampled)
        self.sample(planned)
        drafts = self.propose(planned, num_speculative_tokens=k)
        assert drafts.dtype == torch.int64
        return drafts.tolist()


@pytest.fixture(params=[torch.device("cpu"), STAND_IN], ids=str)
def device(request):
    return request.param


@pytest.fixture
def new_engine(device, daemon):
    engines = []

    def build(**options):
        options = {"name": daemon.name, "deadline_ms": None, **options}
        config = new_vllm_config(options, K, ROWS, MAX_MODEL_LEN)
        engines.append(Engine(config, device, functools.partial(V2Proposer, group=None)))
        return engines[-1]

    yield build
    for engine in engines:
        engine.speculator.shutdown()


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
        assert engine.step(k, **sampled) == expected
    engine.speculator.reset_state()
    wait_until(lambda: not any(worker.requests for worker in read_status(daemon.name).workers))


def test_the_last_slot_can_fill_up(new_engine):
    engine = new_engine(**LOOKUP)
    engine.add("a", [1, 2, 3] * (MAX_MODEL_LEN // 3))
    assert engine.slots["a"] == ROWS - 1
    assert engine.step(a=[1]) == [[2, 3, 1, 1, 1]]


def test_a_request_is_found_where_vllm_passes_only_its_slot(new_engine):
    engine = new_engine(**LOOKUP)
    add_request = engine.speculator.add_request
    engine.speculator.add_request = lambda slot, _data: add_request(slot)
    engine.add("a", [1, 2, 3])
    assert engine.step(a=[1]) == [[2, 3, 1, 1, 1]]
    with pytest.raises(RuntimeError, match="Upgrade both"):
        add_request(0)


def test_a_shim_built_in_inference_mode_works_outside_it(new_engine):
    with torch.inference_mode():
        engine = new_engine(**LOOKUP)
        engine.add("a", [1, 2, 3])
        planned = engine.plan_step({"a": [1]})
        engine.sample(planned)
    assert engine.propose(planned).tolist() == [[2, 3, 1, 1, 1]]
