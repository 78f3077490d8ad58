"""What a worker does with the time of a forward pass."""

import os
import random
import time

import psutil

from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from ngramd.shm.segment.mapping import Segment
from tests.support.processes import wait_until, worker_pids
from tests.support.suffix_traffic import draft_after, novel_text, suffix


def test_the_last_steps_tokens_are_stored_with_no_further_call(name, start_daemon):
    start_daemon(1)
    text = novel_text(40)
    with Client.connect(name, 10_000) as writer, Client.connect(name, None) as reader:
        writer.propose([writer.open([1], suffix("tenant"))], [text], 8)
        wait_until(lambda: read_status(name).stored_tokens == len(text))
        assert draft_after(reader, "tenant", text[:12]) == text[12:20]


def test_one_engines_prompts_do_not_hold_up_the_indexing_of_anothers(name, start_daemon):
    start_daemon(1)
    counters = Segment.attach(name).control.workers[0].counters
    text = novel_text(1_000_000)
    with Client.connect(name, None) as first, Client.connect(name, None) as second:
        requests = [first.open(text, suffix()) for _ in range(8)]
        first.propose(requests, [[]] * 8, 0)
        assert draft_after(second, None, text[:5000] + text[:6]) == text[6:14]
        assert counters.unindexed_requests > 0


def test_drafts_are_the_same_whether_or_not_there_was_time_to_rehearse(name, start_daemon):
    start_daemon(1)
    rng = random.Random(0)
    text = rng.choices(range(30), k=2000)
    text += [token for _ in range(20) for token in text[rng.randrange(1900) :][:15]]
    runs = []
    for namespace, pause_s in ("a", 0), ("b", 0.004):
        with Client.connect(name, None) as client:
            request, drafts = client.open(text[:2000], suffix(namespace)), []
            for start in range(2000, len(text), 2):
                time.sleep(pause_s)
                step = client.propose([request], [text[start : start + 2]], 8)
                drafts.append((step.tolist(), step.confidences.tolist()))
        runs.append(drafts)
    assert runs[0] == runs[1]


def test_workers_stay_within_their_cpus_and_take_all_back_once_idle(name, start_daemon):
    allowed = sorted(os.sched_getaffinity(0))[:2]
    start_daemon(2, cpus=allowed)
    workers = [psutil.Process(pid) for pid in worker_pids(name)]
    with Client.connect(name, None) as client:
        requests = [client.open([1, 2, 3], suffix()) for _ in range(64)]
        for _ in range(300):
            client.propose(requests, [[1]] * 64, 8)
            assert all({*worker.cpu_affinity()} <= {*allowed} for worker in workers)
    wait_until(lambda: all(worker.cpu_affinity() == allowed for worker in workers))


def test_an_operators_pinning_of_a_busy_worker_holds(name, start_daemon):
    start_daemon(2)
    worker, chosen = psutil.Process(worker_pids(name)[0]), [min(os.sched_getaffinity(0))]
    worker.cpu_affinity(chosen)
    with Client.connect(name, None) as client:
        requests = [client.open([1, 2, 3], suffix()) for _ in range(64)]
        stop_s = time.monotonic() + 1.2  # Two sweeps.
        while time.monotonic() < stop_s:
            client.propose(requests, [[1]] * 64, 8)
    assert worker.cpu_affinity() == chosen
