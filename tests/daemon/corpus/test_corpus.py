"""The corpus: what is shared, what is kept apart, and what is evicted first."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.control import read_status
from tests.support.corpus import held, list_sizes, load
from tests.support.processes import kill, replace_worker, thaw, unique_name, wait_until, worker_pids
from tests.support.suffix_traffic import decode, draft_after, knows, novel_text, respond, suffix

SMALLEST = 1 << 20
BASE_TOKENS = range(500, 505)


@pytest.fixture
def namespace():
    return unique_name()


def test_a_response_is_drafted_for_another_client_on_another_worker(daemon, client, namespace):
    text = novel_text(500)
    respond(client, namespace, text)
    with Client.connect(daemon.name, None) as other:
        for start in range(0, 480, 7):  # Across every boundary between blocks.
            assert draft_after(other, namespace, text[start:][:3]) == text[start + 3 :][:8]


def test_a_response_in_progress_helps_another_sample_of_its_prompt(client, namespace):
    text = novel_text(100)
    leader, follower = (client.open([1, 2], suffix(namespace)) for _ in range(2))
    client.propose([leader], [text[:40]], 8)
    assert client.propose([follower], [text[:5]], 8).tolist() == [text[5:13]]


def test_the_way_that_responses_start_is_drafted(client, namespace):
    for seed in range(5):
        middle = [[7, 2, token] for token in novel_text(5, seed)]
        respond(client, namespace, [7, 1, *(token for part in middle for token in part)])
    request = client.open([3], suffix(namespace))
    assert client.propose([request], [[7]], 1).tolist() == [[1]]


def test_other_namespaces_and_requests_with_none_see_nothing(client, namespace):
    text = novel_text(100)
    respond(client, namespace, text)
    for other in (None, namespace + " ", namespace.upper(), namespace[:-1], namespace + "\0"):
        assert draft_after(client, other, text[:20]) == []


def test_prompts_predictions_and_requests_with_no_namespace_are_not_stored(start_daemon, name):
    start_daemon(1)
    prompt, prediction, private = (novel_text(100, seed) for seed in range(3))
    with Client.connect(name, None) as client:
        respond(client, None, private)
        decode(client, suffix("a", prediction=prediction), prompt, [1, 2, 3])
        for text in (prompt, prediction, private):
            assert draft_after(client, "a", text[:20]) == []
        assert draft_after(client, "a", prompt) == []  # Nor is what followed the prompt's end.
    assert list_sizes(name) == [("a", 1, 3)]


def test_a_history_that_is_sent_again_is_not_stored_again(start_daemon, name):
    start_daemon(1)
    with Client.connect(name, None) as client:
        request = client.open(novel_text(50), suffix("a"))
        client.propose([request], [novel_text(30, 1)], 1)
        wait_until(lambda: read_status(name).stored_tokens == 30)  # Storing follows the reply.
        kill(worker_pids(name)[0])
        wait_until(lambda: read_status(name).restarts == 1)
        client.propose([request], [novel_text(20, 2)], 1)
    assert list_sizes(name) == [("a", 1, 50)]


def test_a_long_wait_for_the_corpus_is_not_taken_for_a_stuck_lane(start_daemon, name, monkeypatch):
    monkeypatch.setattr("ngramd.shm.client.client.STUCK_S", 0.3)
    start_daemon(1, corpus_bytes=3 << 29)
    with Client.connect(name, None) as client:
        respond(client, "a", novel_text(400))
    assert list_sizes(name) == [("a", 1, 400)]


def test_drafts_do_not_depend_on_the_namespaces_name(start_daemon, name):
    rng = random.Random(0)
    responses = [rng.choices(range(60), k=300) for _ in range(30)]
    results = []
    for namespace in ("a", "b"):
        supervisor = start_daemon(1, corpus_bytes=SMALLEST)
        with Client.connect(name, None) as client:
            results.append([decode(client, suffix(namespace), [], text) for text in responses])
        supervisor.terminate()
        supervisor.wait()
    assert results[0] == results[1]


def test_a_full_corpus_evicts_the_oldest_first_and_takes_no_more_memory(start_daemon, name):
    start_daemon(1, corpus_bytes=SMALLEST)
    worker = psutil.Process(worker_pids(name)[0])
    texts = [novel_text(400, seed) for seed in range(1000)]
    with Client.connect(name, None) as client:
        for number, text in enumerate(texts):
            respond(client, "a", text)
            if number == 300:
                memory_when_full = worker.memory_info().rss
        ((_, responses, tokens),) = list_sizes(name)
        known = [knows(client, "a", text) for text in texts]
    assert SMALLEST / 40 < tokens < SMALLEST / 8
    assert not any(known[:-responses])
    assert sum(known[-responses:]) > 0.9 * responses
    assert worker.memory_info().rss < memory_when_full + SMALLEST


def test_a_response_longer_than_the_corpus_keeps_its_end(start_daemon, name):
    start_daemon(1, corpus_bytes=SMALLEST)
    text = novel_text(200_000)
    with Client.connect(name, None) as client:
        respond(client, "a", text)
        assert knows(client, "a", text[-100:])
        assert not knows(client, "a", text)


def tenant_traffic(name, tenant, seconds):
    """Return how many own and foreign tokens were drafted. Common tokens make contexts collide."""
    options = suffix(f"tenant {tenant}", base_namespace="base" if tenant else None)
    rng = random.Random(tenant)
    own = range(1000 * (tenant + 1), 1000 * (tenant + 1) + 5)
    allowed = {-1, *range(10), *own, *(BASE_TOKENS if tenant else ())}
    drafted = foreign = 0
    with Client.connect(name, deadline_ms=50) as client:
        end_s = time.monotonic() + seconds
        while time.monotonic() < end_s:
            requests = [client.open([], options) for _ in range(20)]
            for _ in range(rng.randint(1, 30)):
                rows = [rng.choices([*range(10), *own], k=rng.choice([1, 3, 90])) for _ in requests]
                tokens = client.propose(requests, rows, 8).tokens
                drafted += int(np.isin(tokens, own).sum())
                foreign += len(set(tokens.flat) - allowed)
            for request in requests:
                client.finish(request)
    return drafted, foreign


def test_no_token_crosses_while_the_corpus_wraps_and_workers_freeze_and_die(start_daemon, name):
    start_daemon(3, corpus_bytes=SMALLEST)
    rng = random.Random(0)
    base = [("base", rng.choices([*range(10), *BASE_TOKENS], k=300)) for _ in range(5)]
    quiet = [("quiet", rng.choices([*range(10), 600], k=300)) for _ in range(5)]
    load(name, base, pin=True)
    load(name, quiet)
    with ThreadPoolExecutor(3) as pool:
        traffic = [pool.submit(tenant_traffic, name, tenant, 6) for tenant in range(3)]
        while not traffic[-1].done():
            if pid := rng.choice(read_status(name).workers).pid:
                kill(pid, signal.SIGSTOP)  # Perhaps in mid-insert, while the ring moves on.
                time.sleep(0.15)
                replace_worker(name, pid) if rng.random() < 0.2 else thaw(pid)
                time.sleep(0.15)
    results = [future.result() for future in traffic]
    assert [foreign for _, foreign in results] == [0, 0, 0]
    assert min(drafted for drafted, _ in results) > 100
    assert read_status(name).stored_tokens > 10 * SMALLEST / 20
    responses = held(name)
    assert sorted(one for one in responses if one[0] in ("base", "quiet")) == sorted(base + quiet)
    for namespace, tokens in responses:
        if namespace.startswith("tenant"):
            assert {token // 1000 for token in tokens} <= {0, int(namespace[-1]) + 1}
    with Client.connect(name, None) as client:
        respond(client, "after", novel_text(100))
        assert knows(client, "after", novel_text(100))


def test_commands_for_a_daemon_that_is_not_there_say_so(name):
    with pytest.raises(DaemonError, match="no daemon named"):
        list_sizes(name)
