"""Placement by pace, and steps that are too large for their deadline."""

import timeit

import numpy as np
import pytest

from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.client import pacing
from ngramd.shm.client.state import Owner, Request, Step
from ngramd.shm.native.compiler import compile_entry
from ngramd.shm.native.structs import allocate
from tests.support.processes import wait_until
from tests.support.suffix_traffic import novel_text, suffix

ROWS = 4096
K = 64
PERIOD = 7


def new_owner(*paces_ns):
    """Kernels that use no primitive also run as plain Python."""
    owner = allocate(Owner)
    owner.workers, owner.wait_policy.wait_ns_max = len(paces_ns), 10_000_000
    for lane, pace_ns in zip(owner.lanes, paces_ns, strict=False):
        lane.pace_ns = pace_ns
    return owner


@pytest.mark.parametrize(
    ("paces_ns", "shares"),
    [
        ((0, 0, 0), (1, 1, 1)),
        ((1000, 1500), (3, 2)),
        ((1000, 0, 2000), (2, 2, 1)),
        ((50_000, 1000), (1, 2)),  # A lane must keep enough rows to show that it has recovered.
    ],
)
def test_a_slower_worker_is_given_fewer_requests(paces_ns, shares):
    owner = new_owner(*paces_ns)
    for _ in range(300 * sum(shares)):
        pacing.assign_worker(owner, Request(load=8))
    counts = [lane.load / 8 for lane in owner.lanes[: owner.workers]]
    assert counts == pytest.approx([300 * share for share in shares], abs=1)


def test_a_pace_follows_the_steps_and_one_stall_moves_it_little():
    owner, step = new_owner(1000), allocate(Step)
    lane = owner.lanes[0]
    lane.load_asked, lane.done_ns = 100, 100 * 1_000_000
    pacing.learn_paces(owner, step)
    assert lane.pace_ns == 1250
    lane.done_ns = 100 * 3000
    for _ in range(30):
        pacing.learn_paces(owner, step)
    assert lane.pace_ns == pytest.approx(3000, abs=2)


def test_only_a_lasting_overload_is_advised_on_and_only_once():
    owner, step = new_owner(1000, 1000), allocate(Step)
    owner.load = 32_000  # 32 ms of work, for the 5 ms that a step aims at.
    for lane in owner.lanes[:2]:
        lane.load_asked, lane.done_ns = 5000, 5_000_000
    advice = []
    for step.rows_shed in [1] * 20 + [0] + [1] * 100 + [0] + [1] * 100:
        step.workers_wanted = 0
        pacing.learn_paces(owner, step)
        advice.append(step.workers_wanted)
    assert {place: workers for place, workers in enumerate(advice) if workers} == {52: 7}


def first_row(number, batch):
    return pacing.scale_hash(pacing.add_multiply(number, 0, pacing._GOLDEN_TURN), batch)


def test_in_any_few_steps_the_turns_start_all_over_the_batch():
    for first_step in (0, 1000, 2**31):
        starts = sorted(compile_entry(first_row)(first_step + n, ROWS) for n in range(16))
        assert np.diff([*starts, starts[0] + ROWS]).max() < ROWS / 8


class Loops:
    """Each request's text is a loop of its own, so only one draft is right."""

    def __init__(self, client, rows, namespace=None, tree=False):
        self.client, self.place = client, 0
        self.loops = np.array(novel_text(rows * PERIOD)).reshape(rows, PERIOD)
        options = suffix(namespace, tree=tree)
        self.handles = [client.open(np.tile(loop, 8), options) for loop in self.loops]

    def step(self):
        """Return which rows had a draft."""
        texts = self.loops[:, np.arange(self.place, self.place + 1 + K) % PERIOD]
        self.place += 1
        tokens = self.client.propose(self.handles, texts[:, :1], K).tokens
        assert ((tokens == texts[:, 1:]) | (tokens == -1)).all()
        return tokens[:, 0] >= 0


@pytest.fixture(scope="module")
def short_deadline_ms():
    """A quarter of what one worker takes for a step of ROWS, however fast this host is."""
    with PrivateDaemon(1) as daemon, Client.connect(daemon.name, None) as client:
        loops = Loops(client, ROWS)
        return 1000 * min(timeit.repeat(loops.step, number=1, repeat=5)) / 4


def test_an_overload_is_shed_in_turns_and_counted_and_logged_once(
    name, start_daemon, caplog, short_deadline_ms
):
    start_daemon(1)
    with Client.connect(name, short_deadline_ms) as client:
        loops, drafts = Loops(client, ROWS), np.zeros(ROWS, int)

        def each_row_has_had_turns():
            drafts[:] += loops.step()
            return drafts.min() >= 3 and "overloaded" in caplog.text

        wait_until(each_row_has_had_turns, timeout_s=60)
        for _ in range(100):
            drafts += loops.step()
    status = read_status(name)
    assert status.hits == drafts.sum()
    assert status.hurried > 0 == status.misses
    assert status.hits + status.timeouts == status.steps * ROWS
    assert 0 < status.shed <= status.timeouts
    assert caplog.text.count(f"{ROWS} requests a step want about") == 1


def test_overloaded_trees_are_hurried_into_chains_and_shed_in_turns(
    name, start_daemon, short_deadline_ms
):
    start_daemon(1)
    with Client.connect(name, short_deadline_ms) as client:
        loops, drafts = Loops(client, ROWS, tree=True), np.zeros(ROWS, int)

        def each_row_has_had_turns():
            loops.place += 1
            last, right = (loops.loops[:, (loops.place + n) % PERIOD] for n in (-1, 0))
            tokens = client.propose(loops.handles, last[:, None], K).tokens[:, 0]
            assert ((tokens == right) | (tokens == -1)).all()
            drafts[:] += tokens >= 0
            return drafts.min() >= 3

        wait_until(each_row_has_had_turns, timeout_s=60)
    assert min(read_status(name).hurried, read_status(name).shed) > 0


def test_the_tokens_of_shed_rows_reach_the_corpus(name, start_daemon, short_deadline_ms):
    start_daemon(1)
    with Client.connect(name, short_deadline_ms) as client:
        loops = Loops(client, ROWS, "tenant")
        wait_until(lambda: loops.step().any() and read_status(name).shed > ROWS)
        probe = client.open([1, 2] * 9, suffix())
        for start in range(0, ROWS, 256):
            # A lane that is full or behind takes no more.
            wait_until(lambda: client.propose([probe], [[]], 1).lengths[0])
            for handle in loops.handles[start : start + 256]:
                client.finish(handle)
        wait_until(lambda: read_status(name).workers[0].requests == 1)
    assert read_status(name).stored_tokens == ROWS * loops.place


def test_a_blocking_client_is_never_hurried_or_shed(name, start_daemon):
    start_daemon(1)
    with Client.connect(name, None) as client:
        loops = Loops(client, ROWS)
        assert all(loops.step().all() for _ in range(5))
    status = read_status(name)
    assert status.hurried == status.shed == 0
