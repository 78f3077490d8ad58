"""Whatever happens to the daemon, each draft is right or empty, and drafting comes back."""

import functools
import os
import random
import signal
import subprocess

import pytest

from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.control import read_status
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import lane_number
from tests.support.processes import (
    SCRIPT,
    freeze,
    has_ended,
    kill,
    run,
    thaw,
    wait_until,
    worker_pids,
)
from tests.support.suffix_traffic import knows, novel_text, respond
from tests.support.traffic import Traffic


@pytest.fixture
def new_traffic(drafter):
    return functools.partial(Traffic, prompt_lens=(30, 200), drafter=drafter)


def test_each_worker_serves_its_part_of_a_large_batch_without_the_others(
    name, start_daemon, options
):
    start_daemon(2)
    answered = []
    with Client.connect(name, deadline_ms=500) as client:
        requests = [client.open([1, 2, 1], options) for _ in range(200)]

        def step():
            return client.propose(requests, [[]] * 200, 1).lengths

        for pid in worker_pids(name):
            wait_until(lambda: step().all())
            freeze(pid)
            answered.append(step())
            thaw(pid)
    assert answered[0].sum() == answered[1].sum() == 100
    assert (answered[0] + answered[1] == 1).all()


def test_a_frozen_worker_costs_one_deadline_and_its_late_replies_are_dropped(
    name, start_daemon, new_traffic
):
    start_daemon(1)
    with Client.connect(name, deadline_ms=20) as client:
        traffic = new_traffic(client, seed=0, open_requests=8)
        wait_until(traffic.step_is_whole)
        doorbell = Segment.attach(name).control.clients[0].doorbell
        freeze(worker_pids(name)[0])
        assert not any(traffic.step()[0])
        sleeps = doorbell.sleeps
        for _ in range(50):
            assert not any(traffic.step()[0])
        assert doorbell.sleeps == sleeps > 0  # It slept for the first deadline, and never again.
        thaw(worker_pids(name)[0])
        wait_until(traffic.step_is_whole)
        assert read_status(name).clients[0].timeouts >= 51
        assert read_status(name).workers[0].restarts == 0


def test_open_and_finish_do_not_wait_for_a_frozen_worker(name, start_daemon, options):
    start_daemon(1)
    with Client.connect(name, deadline_ms=None) as client:
        freeze(worker_pids(name)[0])
        requests = [client.open([n, *range(100, 30_000), n], options) for n in range(4)]
        client.finish(requests.pop(0))
        assert read_status(name).workers[0].restarts == 0
        thaw(worker_pids(name)[0])
        assert client.propose(requests, [[]] * 3, 2).tolist() == [[100, 101]] * 3
        wait_until(lambda: read_status(name).workers[0].requests == 3)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_a_blocking_client_loses_no_draft_to_a_dead_or_stalled_worker(
    name, start_daemon, fault, new_traffic
):
    start_daemon(2)
    with Client.connect(name, deadline_ms=None) as client:
        traffic = new_traffic(client, seed=1, open_requests=80)
        traffic.check_steps(3)
        for pid in worker_pids(name):
            kill(pid, fault)
        traffic.check_steps(3)
    assert [worker.restarts for worker in read_status(name).workers] == [1, 1]


def test_random_kills_never_give_a_wrong_draft(name, start_daemon, new_traffic):
    start_daemon(2)
    rng = random.Random(2)
    with Client.connect(name, deadline_ms=2) as client:
        traffic = new_traffic(client, seed=2, open_requests=70)
        for _ in range(8):
            wait_until(traffic.step_is_whole)
            victim = rng.choice(worker_pids(name))
            kill(victim)
            wait_until(lambda: traffic.step_is_whole() and victim not in worker_pids(name))  # noqa: B023


@pytest.mark.parametrize("deadline_ms", [20, None])
def test_a_client_moves_to_a_new_daemon_of_the_same_name(
    name, start_daemon, deadline_ms, new_traffic
):
    first = start_daemon(3)
    with Client.connect(name, deadline_ms) as client:
        traffic = new_traffic(client, seed=3, open_requests=140)
        wait_until(traffic.step_is_whole)
        workers = worker_pids(name)
        first.kill()
        wait_until(lambda: all(map(has_ended, workers)))
        if deadline_ms is None:
            with pytest.raises(DaemonError, match="is gone"):
                traffic.step()
        else:
            assert not any(traffic.step()[0])
        start_daemon(2)
        if deadline_ms is None:
            traffic.check_steps(2)
        else:
            wait_until(traffic.step_is_whole)


def test_an_interrupted_wait_leaves_the_client_usable(name, start_daemon, options):
    start_daemon(1)
    with Client.connect(name, deadline_ms=None) as client:
        request = client.open([1, 2, 3], options)
        freeze(worker_pids(name)[0])
        handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        interrupter = ["sh", "-c", f"sleep 0.5; kill -USR1 {os.getpid()}"]
        with subprocess.Popen(interrupter), pytest.raises(KeyboardInterrupt):
            client.propose([request], [[1]], 8)
        signal.signal(signal.SIGUSR1, handler)
        thaw(worker_pids(name)[0])
        assert client.propose([request], [[2]], 3).tolist() == [[3, 1, 2]]


def test_a_killed_clients_slot_and_requests_are_reclaimed(name, start_daemon, options, new_traffic):
    start_daemon(1)
    program = f"""
import os
from ngramd.shm import Client, DraftOptions
client = Client.connect({name!r}, None)
client.propose([client.open(list(range(5000)), {options!r})], [[1]], 1)
os.kill(os.getpid(), 9)
"""
    assert run(*SCRIPT, program, check=False).returncode == -9
    assert read_status(name).workers[0].drafts == 1
    wait_until(lambda: read_status(name).workers[0].memory_bytes == 0)
    assert read_status(name).clients == []
    with Client.connect(name, deadline_ms=None) as client:
        new_traffic(client, seed=4, open_requests=3).check_steps(10)


def test_a_forked_child_cannot_use_or_harm_its_parents_client(daemon, options):
    program = f"""
import os, sys
from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.control import read_status
client = Client.connect({daemon.name!r}, None)
request = client.open([1, 2, 3], {options!r})
if os.fork() == 0:
    try:
        client.propose([request], [[9]], 8)
    except RuntimeError as error:
        print(error)
    client.close()
    sys.exit()
os.wait()
print(client.propose([request], [[1]], 3).tolist(), len(read_status({daemon.name!r}).clients))
"""
    refusal, drafts = run(*SCRIPT, program).stdout.splitlines()
    assert "fork" in refusal
    assert drafts == "[[2, 3, 1]] 1"


@pytest.mark.parametrize("deadline_ms", [5, None])
@pytest.mark.parametrize("word", ["client.epoch", "client.written", "worker.epoch"])
def test_a_lane_that_a_stray_write_has_wedged_starts_over(
    name, start_daemon, word, deadline_ms, options
):
    start_daemon(1)
    lane = Segment.attach(name).control.lanes[lane_number(0, 0)]
    with Client.connect(name, deadline_ms) as client:
        request = client.open([1, 2, 1], options)
        wait_until(lambda: client.propose([request], [[]], 1).tolist() == [[2]])
        freeze(worker_pids(name)[0])
        written = lane.client.written
        client.submit([request], [[]], 1)
        side, field = word.split(".")
        setattr(getattr(lane, side), field, written)  # As a write position, it hides the ask.
        thaw(worker_pids(name)[0])
        client.collect()
        wait_until(lambda: client.propose([request], [[]], 1).tolist() == [[2]])


def test_a_lane_whose_worker_never_seems_to_catch_up_starts_over(name, start_daemon, options):
    start_daemon(1)
    lane = Segment.attach(name).control.lanes[lane_number(0, 0)]
    with Client.connect(name, 5) as client:
        request = client.open([1, 2, 1], options)
        wait_until(lambda: client.propose([request], [[]], 1).tolist() == [[2]])
        freeze(worker_pids(name)[0])
        assert client.propose([request], [[]], 1).tolist() == [[]]
        thaw(worker_pids(name)[0])
        wait_until(lambda: lane.worker.read == lane.client.written)
        epoch = lane.client.epoch
        lane.worker.read -= 1
        wait_until(lambda: client.propose([request], [[]], 1).tolist() == [[2]])
        assert lane.client.epoch > epoch


def test_clients_killed_at_random_points_disturb_no_other(name, start_daemon, options, new_traffic):
    start_daemon(1)
    program = f"""
import os, random, signal
from ngramd.shm import Client, DraftOptions
Client.connect({name!r}).close()
for seed in range(100):  # More than there are client slots.
    if os.fork() == 0:
        signal.setitimer(signal.ITIMER_REAL, random.Random(seed).uniform(0.0001, 0.02))
        client = Client.connect({name!r}, None)
        while True:
            request = client.open(list(range(20_000)), {options!r})
            client.propose([request], [[1]], 4)
            client.finish(request)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGALRM
"""
    with Client.connect(name, deadline_ms=None) as client:
        traffic = new_traffic(client, seed=7, open_requests=3)
        with subprocess.Popen([*SCRIPT, program]) as killer:
            while killer.poll() is None:
                traffic.check_steps(30)
    assert killer.returncode == 0
    wait_until(lambda: read_status(name).memory_bytes == len(read_status(name).clients) == 0)
    assert read_status(name).restarts == 0


def test_garbage_in_a_lane_crashes_no_worker_and_no_other_client(name, start_daemon, new_traffic):
    start_daemon(1)
    rng = random.Random(5)
    segment = Segment.attach(name)
    with Client.connect(name, 50) as victim, Client.connect(name, None) as bystander:
        traffic = new_traffic(victim, seed=5, open_requests=4)
        other_traffic = new_traffic(bystander, seed=6, open_requests=4)
        lane = lane_number(0, 0)
        sides = segment.control.lanes[lane].client, segment.control.lanes[lane].worker
        start, stop = map(segment.geometry.token_ring_offset, (lane, lane + 1))
        for _ in range(20):
            wait_until(traffic.step_is_whole)
            segment.memory[start:stop] = rng.randbytes(stop - start)
            rng.choice(sides).written += rng.choice([3, 50, 4000, -1, 1 << 40])
            other_traffic.check_steps(3)
        wait_until(traffic.step_is_whole)
    assert read_status(name).workers[0].restarts == 0


def test_the_corpus_outlives_every_worker(name, start_daemon):
    start_daemon(2)
    text = novel_text(200)
    with Client.connect(name, None) as client:
        respond(client, "a", text)
        for pid in worker_pids(name):
            kill(pid)
        wait_until(lambda: read_status(name).restarts == 2)
        assert knows(client, "a", text)
