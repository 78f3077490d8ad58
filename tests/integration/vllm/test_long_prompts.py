"""Both adapters let their client borrow a long prompt."""

import contextlib

import pytest

from benchmarks.support.stand_in_runner import new_vllm_config
from ngramd.shm.client import client as client_module
from ngramd.shm.client.upload import BorrowedPrompts
from tests.support import stand_in_engines
from tests.support.processes import wait_until

MAX_MODEL_LEN = 50_000


@pytest.fixture(params=[stand_in_engines.V1Engine, stand_in_engines.V2Engine])
def engine(request, daemon, monkeypatch):
    monkeypatch.setattr(client_module, "_TOKENS_SENT_PER_MS", 0)
    monkeypatch.setattr(stand_in_engines, "MAX_MODEL_LEN", MAX_MODEL_LEN)
    options = {"name": daemon.name, "deadline_ms": 10_000, "min_confidence": 0}
    with contextlib.closing(request.param(new_vllm_config(options, 4, 2, MAX_MODEL_LEN))) as one:
        yield one


def test_a_long_prompt_is_read_after_its_first_step_and_then_drafted_from(engine, monkeypatch):
    chunks, queue = [], BorrowedPrompts._queue_chunk
    monkeypatch.setattr(BorrowedPrompts, "_queue_chunk", lambda *a: chunks.append(a) or queue(*a))
    engine.add("a", list(range(40_000)))
    assert not chunks
    assert engine.step(a=[39_900, 39_901, 39_902]) == [[39_903, 39_904, 39_905, 39_906]]
    starts = iter(range(0, 10_000, 10))

    def drafts_from_the_start():
        start = next(starts)
        return engine.step(a=[start, start + 1, start + 2]) == [[*range(start + 3, start + 7)]]

    wait_until(drafts_from_the_start)
    assert len(chunks) > 1
