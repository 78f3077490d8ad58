"""Placement by pace, and steps that are too large for their deadline."""

import numpy as np
import pytest

from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from ngramd.shm.client import pacing
from ngramd.shm.client.state import Owner, Request, Step
from ngramd.shm.native.compiler import compile_entry
from ngramd.shm.native.structs import allocate
from tests.support.processes import wait_until
from tests.support.suffix_traffic import novel_text, suffix

ROWS = 4096
K = 8
DEADLINE_MS = 60_000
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
    assert {index: workers for index, workers in enumerate(advice) if workers} == {52: 7}


def first_row(number, batch):
    return pacing.scale_hash(pacing.add_multiply(number, 0, pacing._GOLDEN_TURN), batch)


def test_in_any_few_steps_the_turns_start_all_over_the_batch():
    for first_step in (0, 1000, 2**31):
        starts = sorted(compile_entry(first_row)(first_step + n, ROWS) for n in range(16))
        assert np.diff([*starts, starts[0] + ROWS]).max() < ROWS / 8


class Loops:
    """Each request's text is a loop of its own, so only one draft is right."""

    def __init__(self, client, namespace=None, tree=False):
        self.client, self.position = client, 0
        self.loops = np.array(novel_text(ROWS * PERIOD)).reshape(ROWS, PERIOD)
        options = suffix(namespace, tree=tree, min_confidence=0.5)
        self.handles = [client.open(np.tile(loop, 8), options) for loop in self.loops]
        client.propose(self.handles, [[]] * ROWS, 0)

    def overloaded_step(self):
        """Tell the client that its worker is slow, and then that most of the deadline has passed.

        Return which rows had a draft.
        """
        texts = self.loops[:, np.arange(self.position, self.position + 1 + K) % PERIOD]
        self.position += 1
        owner = self.client._attachment.state.owner
        owner.lanes[0].pace_ns = DEADLINE_MS * 1_000_000 // (ROWS * 8)
        self.client.submit(self.handles, texts[:, :1], K)
        owner.spent_ns = DEADLINE_MS * 600_000
        tokens = self.client.collect().tokens
        assert ((tokens == texts[:, 1:]) | (tokens == -1)).all()
        return tokens[:, 0] >= 0


@pytest.mark.parametrize("tree", [False, True])
def test_an_overload_is_shed_in_turns_and_counted_and_logged_once(name, start_daemon, caplog, tree):
    start_daemon(1)
    with Client.connect(name, DEADLINE_MS) as client:
        loops = Loops(client, tree=tree)
        drafts = sum(loops.overloaded_step() for _ in range(100))
    status = read_status(name)
    assert 3 <= drafts.min() <= drafts.max() < 20
    assert status.hits == drafts.sum()
    assert status.hurried > 0 == status.misses
    assert status.shed == status.timeouts == 100 * ROWS - status.hits
    assert caplog.text.count("is overloaded") == 1


def test_the_tokens_of_shed_rows_reach_the_corpus(name, start_daemon):
    start_daemon(1)
    with Client.connect(name, DEADLINE_MS) as client:
        loops = Loops(client, "tenant")
        for _ in range(5):
            assert not loops.overloaded_step().all()
        for handle in loops.handles:
            client.finish(handle)
        wait_until(lambda: read_status(name).stored_tokens == ROWS * 5)


def test_a_blocking_client_is_never_hurried_or_shed(name, start_daemon):
    start_daemon(1)
    with Client.connect(name, None) as client:
        loops = Loops(client)
        assert all(loops.overloaded_step().all() for _ in range(5))
    status = read_status(name)
    assert status.hurried == status.shed == 0
