"""Test what a worker does during the engine's forward pass."""

import os
import random
import time

import psutil
import pytest

from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.switches import Switch, set_switch
from ngramd.shm.segment.mapping import Segment
from tests.support.processes import unique_name, wait_until, worker_pids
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

    def overtakes():
        with Client.connect(name, None) as first, Client.connect(name, None) as second:
            first.propose([first.open(text, suffix()) for _ in range(8)], [[]] * 8, 0)
            assert draft_after(second, None, text[:5000] + text[:6]) == text[6:14]
            return counters.unindexed_requests > 0

    wait_until(overtakes)  # On a busy host the worker can finish both before we look.


def test_warming_the_cache_changes_no_draft(name, start_daemon, request):
    start_daemon(1)
    psutil.Process(worker_pids(name)[0]).cpu_affinity(request.getfixturevalue("two_cpus")[1:])
    counters = Segment.attach(name).control.workers[0].counters
    rng = random.Random(0)
    text = rng.choices(range(30), k=2000)
    text += [token for _ in range(20) for token in text[rng.randrange(1900) :][:15]]

    def decode(forward_pass_s):
        with Client.connect(name, None) as client:
            handle = client.open(text[:2000], suffix(unique_name()))
            for start in range(2000, len(text), 2):
                time.sleep(forward_pass_s)
                step = client.propose([handle], [text[start : start + 2]], 8)
                yield step.tolist(), step.confidences.tolist()

    def has_warmed_often():
        assert list(decode(0.004)) == back_to_back
        return counters.warming_drafts > 100

    back_to_back = list(decode(0))
    wait_until(has_warmed_often, timeout_s=120)


def test_a_worker_does_not_wake_ahead_for_an_engine_in_shadow_mode(name, start_daemon, two_cpus):
    start_daemon(1)
    psutil.Process(worker_pids(name)[0]).cpu_affinity(two_cpus[1:])
    counters = Segment.attach(name).control.workers[0].counters
    set_switch(name, "watched", Switch("shadow"))
    with Client.connect(name, None, engine_name="watched") as client:
        handle = client.open([0], suffix())
        for token in range(100):
            time.sleep(0.004)  # This stands for a forward pass.
            client.propose([handle], [[token]], 8)
    assert counters.drafts > counters.warming_drafts == 0


@pytest.fixture
def narrowed_worker(name, start_daemon, request):
    """Run two workers on two CPUs. Return one that has narrowed its affinity, and the CPUs."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    start_daemon(2, cpus=cpus)
    request.getfixturevalue("two_cpus")
    workers = [psutil.Process(pid) for pid in worker_pids(name)]
    with Client.connect(name, None) as client:
        requests = [client.open([1, 2, 3], suffix()) for _ in range(64)]

        def find_narrowed():
            for _ in range(10):
                client.propose(requests, [[1]] * 64, 8)
            return [one for one in workers if one.cpu_affinity() != cpus]

        return wait_until(find_narrowed, timeout_s=120)[0], cpus


def test_a_worker_takes_all_its_cpus_back_once_idle(narrowed_worker):
    worker, cpus = narrowed_worker
    wait_until(lambda: worker.cpu_affinity() == cpus)


def test_a_worker_does_not_undo_an_operators_pinning(narrowed_worker, name):
    worker, cpus = narrowed_worker
    wait_until(lambda: not any(one.requests for one in read_status(name).workers))
    chosen = [cpus[worker.cpu_affinity() == cpus[:1]]]
    worker.cpu_affinity(chosen)
    counters = Segment.attach(name).control.workers[worker_pids(name).index(worker.pid)].counters
    beats = counters.heartbeat  # An idle worker beats once for each look at its CPUs.
    wait_until(lambda: counters.heartbeat > beats + 2)
    assert worker.cpu_affinity() == chosen
