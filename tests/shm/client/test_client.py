"""A client against a healthy daemon."""

import concurrent.futures
import contextlib
import random

import numpy as np
import pytest

from ngramd.shm import Client, DaemonError, DraftOptions
from ngramd.shm.admin.control import read_status
from ngramd.shm.limits import CLIENTS_MAX, DRAFT_LEN_MAX, REQUESTS_MAX, WORKERS_MAX
from tests.support.oracle import knotty_tokens, oracle_draft
from tests.support.processes import wait_until
from tests.support.traffic import Traffic

ANY_MATCH = DraftOptions(prompt_lookup_min=1, prompt_lookup_max=8)


def total(daemon, counter):
    return sum(getattr(worker, counter) for worker in read_status(daemon.name).workers)


@pytest.mark.parametrize(("open_requests", "steps"), [(1, 400), (12, 150), (200, 12)])
def test_drafts_are_the_oracles_as_requests_come_and_go(client, open_requests, steps):
    traffic = Traffic(client, seed=open_requests, open_requests=open_requests)
    traffic.check_steps(steps)
    assert traffic.finished > 0


def test_drafts_come_padded_with_lengths_and_as_lists(client):
    requests = [client.open(prompt, ANY_MATCH) for prompt in ([0, 5, 6], [9], [1, 2, 3, 4, 5, 6])]
    drafts = client.propose(requests, [[0], [8], [1]], k=4)
    client.propose(requests, [[5], [9], [2]], k=4)  # It must not write over the first.
    assert drafts.tokens.dtype == drafts.lengths.dtype == np.int32
    assert drafts.tokens.tolist() == [[5, 6, 0, -1], [-1, -1, -1, -1], [2, 3, 4, 5]]
    assert drafts.lengths.tolist() == [3, 0, 4]
    assert drafts.tolist() == [[5, 6, 0], [], [2, 3, 4, 5]]


def test_empty_rows_batches_and_drafts_are_fine(client):
    request = client.open([], ANY_MATCH)
    assert client.propose([request], [[]], 3).tolist() == [[]]
    assert client.propose([request], [[1, 2, 1]], 0).tokens.shape == (1, 0)
    assert client.propose([], [], 3).tokens.shape == (0, 3)
    assert client.propose([request], [[]], 3).tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("prompt", "options", "draft"),
    [
        ([1, 2, 3, 4, 5, 1], {}, [2, 3, 4, 5, 1]),
        ([1, 2, -7, 4, 5, 1], {}, [2]),
        ([1, 2, -1, 4, 5, 1], {}, [2]),
        ([1, 2**31 - 1, 0, 1], {}, [2**31 - 1, 0, 1]),
        ([1, 2, 3, 4, 5, 1], {"vocab_size": 4}, [2, 3]),
        ([1, 2, 3, 4, 5, 1], {"stop_tokens": {4, 5}}, [2, 3, 4]),
        ([1, 2, 3, 4, 5, 1], {"banned_tokens": {4, 5}}, [2, 3]),
        ([1, 2, 3, 4, 5, 1], {"banned_tokens": [4], "stop_tokens": [4]}, [2, 3]),
        ([1, 2, 3, 4, 5, 1], {"max_draft_tokens": 2}, [2, 3]),
        ([1, 2, 3, 4, 5, 1], {"max_draft_tokens": 0}, []),
        ([1, 2, 3, 4, 5, 1], {"max_model_len": 8}, [2, 3]),
        ([1, 2, 3, 4, 5, 1], {"max_model_len": 6}, []),
        ([1, 2, 3, 4, 5, 1], {"max_model_len": 2}, []),
        ([1, 2, 1, 3, 1], {"tie": "earliest"}, [2, 1, 3, 1]),
        ([1, 2, 1, 3, 1], {"tie": "latest"}, [3, 1]),
    ],
)
def test_options_shape_the_draft(client, prompt, options, draft):
    request = client.open(prompt, DraftOptions(prompt_lookup_min=1, **options))
    assert client.propose([request], [[]], 8).tolist() == [draft]


def test_a_reused_slot_keeps_nothing_of_its_last_request(client):
    client.finish(client.open([1, 2, 3], DraftOptions(stop_tokens=[8], vocab_size=9)))
    request = client.open([7, 8, 9, 7], ANY_MATCH)
    assert client.propose([request], [[]], 8).tolist() == [[8, 9, 7]]


@pytest.mark.parametrize("tie", ["earliest", "latest"])
def test_a_prompt_of_many_rings_drafts_the_same_before_and_after_indexing(client, daemon, tie):
    options = DraftOptions(prompt_lookup_min=3, prompt_lookup_max=6, tie=tie)
    history = np.random.default_rng(0).integers(30, size=1_000_000).tolist()
    history += history[500_000:500_010]
    request = client.open(history, options)
    expected = [oracle_draft(history, options, 8)]
    assert client.propose([request], [[]], 8).tolist() == expected != [[]]
    wait_until(lambda: total(daemon, "unindexed_requests") == 0)
    assert total(daemon, "memory_bytes") > 8 * len(history)  # More than the tokens: an index.
    assert client.propose([request], [[]], 8).tolist() == expected


@pytest.mark.parametrize("tie", ["earliest", "latest"])
def test_a_history_outgrows_its_index_many_times(client, tie):
    rng = random.Random(1)
    options = DraftOptions(prompt_lookup_min=2, prompt_lookup_max=4, tie=tie)
    request = client.open([], options)
    history = []
    for _ in range(60):
        new_tokens = rng.choices(range(40), k=rng.choice([1, 129, 700]))
        history += new_tokens
        drafts = client.propose([request], [new_tokens], 5)
        assert drafts.tolist() == [oracle_draft(history, options, 5)]


def test_the_largest_step_passes_the_smallest_rings(name, start_daemon):
    start_daemon(WORKERS_MAX)
    prompt = knotty_tokens(random.Random(0), 400)
    with Client.connect(name, deadline_ms=None) as client:
        requests = [client.open([row + 1000, *prompt], ANY_MATCH) for row in range(REQUESTS_MAX)]
        with pytest.raises(ValueError, match=f"{REQUESTS_MAX} open requests"):
            client.open([1])
        new_tokens = np.arange(1000, 1000 + REQUESTS_MAX).reshape(-1, 1)
        drafts = client.propose(requests, new_tokens, DRAFT_LEN_MAX)
        assert (drafts.tokens == prompt[:DRAFT_LEN_MAX]).all()
        client.finish(requests[0])
        assert client.propose([client.open([1, 1], ANY_MATCH)], [[]], 1).tolist() == [[1]]


def test_submit_and_collect_are_the_halves_of_propose(client):
    first, second = client.open([1, 2, 3], ANY_MATCH), client.open([4, 5, 6], ANY_MATCH)
    with pytest.raises(RuntimeError, match="submit"):
        client.collect()
    client.submit([first, second], [[1], [4]], k=2)
    with pytest.raises(RuntimeError, match="collect"):
        client.submit([first], [[9]], k=2)
    assert client.collect().tolist() == [[2, 3], [5, 6]]
    assert client.propose([first], [[]], k=2).tolist() == [[2, 3]]


@pytest.mark.parametrize("padding", [0, 100_000])  # The ask has, or has not, been sent by then.
def test_a_request_finished_in_mid_step_gets_no_draft_and_nor_does_its_successor(client, padding):
    gone = client.open([0] * padding + [1, 2, 3], ANY_MATCH)
    kept = client.open([4, 5, 6], ANY_MATCH)
    client.submit([gone, kept], [[1], [4]], k=2)
    client.finish(gone)
    successor = client.open([7, 8, 9, 7], ANY_MATCH)
    assert client.collect().tolist() == [[], [5, 6]]
    assert client.propose([successor], [[]], k=2).tolist() == [[8, 9]]


def test_clients_share_a_daemon_without_seeing_each_other(daemon):
    def run_client(seed):
        with Client.connect(daemon.name, deadline_ms=None) as client:
            Traffic(client, seed, open_requests=5).check_steps(60)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(run_client, range(6)))


@pytest.mark.parametrize(
    ("given", "drafter"),
    [
        ({}, "suffix"),
        ({"namespace": "a", "min_confidence": 0}, "suffix"),
        ({"prompt_lookup_min": 5}, "ngram"),
        ({"tie": "earliest", "min_confidence": 0}, "ngram"),
        ({"drafter": "suffix", "tie": "latest"}, "suffix"),
    ],
)
def test_the_drafter_is_suffix_unless_an_option_of_ngram_is_given(given, drafter):
    assert DraftOptions(**given).drafter == drafter


def test_small_batches_are_packed_and_clients_start_on_different_workers(name, start_daemon):
    start_daemon(3)
    ngram = DraftOptions(drafter="ngram")
    with Client.connect(name, None) as first, Client.connect(name, None) as second:
        for client, batch in [(first, 10), (second, 20)]:
            client.propose([client.open([1], ngram) for _ in range(batch)], [[]] * batch, 1)
        assert [worker.requests for worker in read_status(name).workers] == [10, 20, 0]


def test_the_client_past_the_limit_is_refused_until_one_leaves(daemon):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client.connect(daemon.name)) for _ in range(CLIENTS_MAX)]
        with pytest.raises(DaemonError, match=f"{CLIENTS_MAX} clients"):
            Client.connect(daemon.name)
        clients[5].close()
        with Client.connect(daemon.name, deadline_ms=None) as late:
            Traffic(late, seed=0, open_requests=3).check_steps(10)


def test_finishing_and_closing_free_the_workers_memory(client, daemon):
    requests = [client.open(list(range(2000))) for _ in range(100)]
    client.propose(requests, [[]] * 100, 1)
    wait_until(lambda: total(daemon, "requests") == 100)
    for request in requests[:60]:
        client.finish(request)
    wait_until(lambda: total(daemon, "requests") == 40)
    client.close()
    wait_until(lambda: total(daemon, "requests") == total(daemon, "memory_bytes") == 0)
    assert read_status(daemon.name).clients == []


def test_a_closed_client_says_so(client):
    request = client.open([1])
    client.close()
    client.close()
    for call in (
        lambda: client.open([1]),
        lambda: client.propose([request], [[1]], 1),
        client.collect,
        lambda: client.finish(request),
    ):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_connecting_to_no_daemon_names_the_fix(name):
    with pytest.raises(DaemonError, match=f"ngramd start --name {name}"):
        Client.connect(name)
