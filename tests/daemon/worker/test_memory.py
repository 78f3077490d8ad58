"""Memory has a limit, costs only drafts when it runs out, and levels off."""

import random
import subprocess

import numpy as np
import psutil
import pytest

from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.control import read_status
from tests.support.corpus import list_sizes
from tests.support.processes import ROOT, SCRIPT, freeze, thaw, wait_until, worker_pids
from tests.support.suffix_traffic import knows, novel_text, suffix
from tests.support.traffic import Traffic

ANY_MATCH = DraftOptions(prompt_lookup_min=1, prompt_lookup_max=8)
MIB = 1 << 20


def test_past_the_limit_requests_lose_their_index_and_then_their_drafts(name, start_daemon):
    start_daemon(1, memory_limit_bytes=4 * MIB)
    with Client.connect(name, deadline_ms=None) as client:

        def open_and_draft():
            request = client.open(np.arange(200_000), ANY_MATCH)  # 0.9 MB, and 2 MB of index.
            draft = client.propose([request], [[5]], 2).tolist()[0]
            wait_until(lambda: read_status(name).workers[0].unindexed_requests == 0)
            assert read_status(name).memory_bytes <= 4 * MIB
            return request, draft, read_status(name).workers[0].memory_refusals

        requests, drafts, refusals = zip(*(open_and_draft() for _ in range(3)), strict=True)
        assert (drafts, refusals) == (([6, 7], [6, 7], []), (0, 1, 2))
        assert client.propose(requests, [[8]] * 3, 1).tolist() == [[9], [9], []]
        for request in requests:
            client.finish(request)
        assert open_and_draft()[1:] == ([6, 7], 2)
    assert read_status(name).restarts == 0


@pytest.mark.parametrize("deadline_ms", [None, 10])
def test_requests_that_found_no_room_all_draft_again_once_there_is_some(
    name, start_daemon, options, deadline_ms
):
    start_daemon(2, memory_limit_bytes=64 * MIB)
    with Client.connect(name, deadline_ms) as client:

        def open_all(count, length):
            requests = [client.open(np.arange(length) % 5000, options) for _ in range(count)]
            wait_until(lambda: step(requests) is not None)
            return requests

        def step(requests):
            """Return how many requests got the right draft, or None if a draft came late."""
            late = read_status(name).timeouts
            drafts = client.propose(requests, [[]] * len(requests), 2).tolist()
            assert all(draft in ([], [0, 1]) for draft in drafts)
            return sum(map(bool, drafts)) if read_status(name).timeouts == late else None

        large, small = open_all(150, 100_000), open_all(16, 20_000)
        wait_until(lambda: (step(small) or 0) < 16)
        assert read_status(name).memory_bytes < 65 * MIB
        for request in large:
            client.finish(request)
        wait_until(lambda: step(small) == 16)
        # Their refused indexes are built too: a history alone takes 4.5 bytes per token.
        wait_until(lambda: step(small) and read_status(name).memory_bytes > 16 * 20_000 * 12)
        for request in small:
            client.finish(request)
        wait_until(lambda: step([]) == read_status(name).memory_bytes == 0)


def test_a_response_that_found_no_room_is_stored_whole_once_there_is_some(name, start_daemon):
    start_daemon(1, memory_limit_bytes=MIB)
    text = novel_text(60)
    with Client.connect(name, None) as client:
        hog = client.open(np.arange(200_000))
        client.propose([hog], [[]], 0)
        request = client.open(np.arange(100_000), suffix("a"))
        assert client.propose([request], [text[:30]], 1).tolist() == [[]]
        client.finish(hog)
        client.propose([request], [text[30:]], 0)
        assert knows(client, "a", text)
    assert list_sizes(name) == [("a", 1, 60)]


def test_an_index_that_was_refused_is_built_once_there_is_room(name, start_daemon, options):
    start_daemon(1, memory_limit_bytes=4 * MIB)
    with Client.connect(name, None) as client:
        hog = client.open(np.arange(650_000))
        client.propose([hog], [[]], 0)
        request = client.open(np.arange(50_000), options)
        assert client.propose([request], [[5, 6]], 1).tolist() == [[7]]
        wait_until(lambda: read_status(name).workers[0].memory_refusals == 2)
        client.finish(hog)
        assert client.propose([request], [[7]], 1).tolist() == [[8]]
        wait_until(lambda: read_status(name).memory_bytes > 50_000 * 12)


def test_memory_levels_off_as_requests_come_and_go(name, start_daemon, options):
    start_daemon(1)
    rng = random.Random(0)
    tokens = np.random.default_rng(0).integers(1000, size=20_000, dtype=np.int32)
    processes = [psutil.Process(), psutil.Process(worker_pids(name)[0])]
    with Client.connect(name, deadline_ms=None) as client:
        requests = [client.open(tokens, options) for _ in range(30)]

        def churn(count):
            for _ in range(count):
                client.finish(requests.pop(rng.randrange(30)))
                requests.append(client.open(tokens[: rng.randrange(20_000)], options))
                client.propose(requests, [[1]] * 30, 4)
            return np.array([process.memory_info().rss for process in processes])

        settled = churn(1000)
        assert (churn(4000) < settled + 12 * MIB).all()  # A leak would be 160 MB or more.


def test_a_frozen_client_loses_its_requests_and_goes_on_when_thawed(name, start_daemon, drafter):
    start_daemon(1, idle_timeout_s=1)
    program = f"""
from ngramd.shm import Client
from tests.support.traffic import Traffic
import select, sys
traffic = Traffic(Client.connect({name!r}, None), 0, 20, [300], {drafter!r})
traffic.check_steps(5)
print("stepping", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    traffic.check_steps(5)
traffic.check_steps(5)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([*SCRIPT, program], **pipes, cwd=ROOT) as frozen,
        Client.connect(name, deadline_ms=None) as client,
    ):
        bystander = Traffic(client, seed=1, open_requests=3, prompt_lens=[300], drafter=drafter)
        assert frozen.stdout.readline() == b"stepping\n"
        freeze(frozen.pid)
        try:
            wait_until(
                lambda: bystander.check_steps(9) or read_status(name).workers[0].requests <= 3
            )
        finally:
            thaw(frozen.pid)
    assert frozen.returncode == 0


def test_sixteen_engines_hold_4096_requests_each(daemon):
    clients = [Client.connect(daemon.name, deadline_ms=None) for _ in range(16)]
    batches = [
        [c.open([9, n, 9], ANY_MATCH) for _ in range(4096)] for n, c in enumerate(clients, 10)
    ]
    for number, (client, batch) in enumerate(zip(clients, batches, strict=True), 10):
        assert (client.propose(batch, [[]] * 4096, 1).tokens == number).all()
    wait_until(lambda: sum(w.requests for w in read_status(daemon.name).workers) == 16 * 4096)
    for client in clients:
        client.close()
    wait_until(lambda: read_status(daemon.name).memory_bytes == 0)
