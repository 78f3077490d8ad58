"""A long prompt goes to its worker in chunks, newest first, and a borrowed one is read so too."""

import array
import sys

import numpy as np
import pytest
import torch

from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.control import read_status
from ngramd.shm.client import client as client_module
from ngramd.shm.client.upload import NEWEST_LEN
from ngramd.shm.limits import HISTORY_LEN_MAX
from tests.support.processes import kill, wait_until, worker_pids
from tests.support.suffix_traffic import novel_text, suffix

TEXT = novel_text(100_000)
FORMS = {
    "list": list,
    "tuple": tuple,
    "array": lambda tokens: array.array("i", tokens),
    "numpy": np.array,
    "tensor": torch.tensor,
    "numpy integers": lambda tokens: list(np.array(tokens)),
}


@pytest.fixture
def connect(monkeypatch):
    """Make clients that treat all but short prompts as long, and that no busy host makes late."""
    monkeypatch.setattr(client_module, "_TOKENS_SENT_PER_MS", 0)
    return lambda name: Client.connect(name, deadline_ms=10_000)


@pytest.fixture
def client(connect, daemon):
    with connect(daemon.name) as connected:
        yield connected


def copies(client, request, start):
    """Return whether the passage of TEXT at `start` is drafted after its first tokens."""
    tokens = [1, *TEXT[start : start + 6]]
    return client.propose([request], [tokens], 8).tolist() == [TEXT[start + 6 : start + 14]]


def await_start(client, request):
    starts = iter(range(0, 10_000, 20))
    wait_until(lambda: copies(client, request, next(starts)))


@pytest.mark.parametrize("borrow", [False, True])
def test_the_newest_part_is_drafted_from_at_once_and_the_oldest_later(client, borrow):
    request = client.open(TEXT, suffix(), borrow=borrow)
    assert copies(client, request, len(TEXT) - NEWEST_LEN // 2)
    assert not copies(client, request, 20_000)
    await_start(client, request)
    assert all(copies(client, request, start) for start in range(10_000, 99_000, 997))


@pytest.mark.parametrize("form", FORMS)
def test_whatever_can_be_sliced_can_be_borrowed_and_is_let_go_of(client, form):
    prompt = FORMS[form](TEXT)
    references = sys.getrefcount(prompt)
    request = client.open(prompt, suffix(), borrow=True)
    assert sys.getrefcount(prompt) == references + 1
    await_start(client, request)
    assert sys.getrefcount(prompt) == references


def test_a_prompt_that_was_not_borrowed_may_be_changed_at_once(client):
    prompt = list(TEXT)
    request = client.open(prompt, suffix())
    prompt.clear()
    await_start(client, request)


def test_a_borrowed_prompt_may_grow(client):
    prompt = list(TEXT)
    request = client.open(prompt, suffix(), borrow=True)
    prompt += [5, 6, 7]
    await_start(client, request)
    assert all(copies(client, request, start) for start in range(10_000, 99_000, 997))


@pytest.mark.parametrize(
    "options", [DraftOptions(prompt_lookup_min=5), suffix(prediction=[2, 3])], ids=["ngram", "hint"]
)
def test_a_drafter_that_needs_the_whole_history_gets_it_in_the_first_step(client, options):
    assert copies(client, client.open(TEXT, options, borrow=True), 0)


def test_a_blocking_client_drafts_from_all_of_a_borrowed_prompt_at_once(daemon):
    with Client.connect(daemon.name, None) as blocking:
        assert copies(blocking, blocking.open(TEXT, suffix(), borrow=True), 0)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(list.clear, "shortened"), (lambda prompt: prompt.__setitem__(50_000, "x"), "prompt_tokens")],
)
def test_a_bad_borrowed_prompt_is_logged_and_costs_only_its_start(client, caplog, spoil, cause):
    prompt = list(TEXT)
    request, other = (client.open(one, suffix(), borrow=True) for one in (prompt, TEXT))
    spoil(prompt)
    await_start(client, other)
    assert "drafting without the first" in caplog.text
    assert cause in caplog.text
    assert copies(client, request, len(TEXT) - 100)


def test_the_rest_of_a_borrowed_prompt_with_a_bad_token_is_indexed(client):
    prompt = ["x", *novel_text(20_000, lowest=5_000_000), *TEXT, *[2] * 200_000]
    await_start(client, client.open(prompt, suffix(), borrow=True))  # No scan reaches so far back.


def test_a_borrowed_prompt_past_the_limit_is_refused_at_once(client):
    with pytest.raises(ValueError, match="a history holds at most"):
        client.open(np.zeros(HISTORY_LEN_MAX + 1, np.int32), suffix(), borrow=True)


def test_a_slots_next_request_gets_no_chunk_of_the_last(client):
    others = novel_text(len(TEXT), lowest=5_000_000)
    for steps in range(6):
        request = client.open(others, suffix(), borrow=True)
        for _ in range(steps):
            client.propose([request], [[1]], 8)
        client.finish(request)
        successor = client.open(TEXT, suffix(), borrow=True)
        await_start(client, successor)
        assert all(copies(client, successor, start) for start in range(10_000, 99_000, 4999))
        client.finish(successor)


@pytest.mark.parametrize("steps", [0, 2, 40])
def test_a_new_worker_is_sent_the_chunks_again_and_no_prompt_is_stored(
    name, start_daemon, connect, steps
):
    start_daemon(1)
    with connect(name) as client:
        request = client.open(TEXT, suffix("tenant"), borrow=True)
        for _ in range(steps):
            client.propose([request], [[1]], 8)
        kill(worker_pids(name)[0])
        await_start(client, request)
        assert all(copies(client, request, start) for start in range(10_000, 99_000, 4999))
        assert read_status(name).stored_tokens < 5000
