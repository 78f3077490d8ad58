"""Test the governor on simulated engines and synthetic traffic."""

import functools
import itertools
import math
import random

import pytest

from benchmarks.engine.simulation import (
    ENGINES,
    K,
    Simulation,
    count_tokens,
    over_the_best,
    run_fixed,
)
from ngramd.shm import DraftOptions
from ngramd.shm.client.governor.verifier import Verifier, choose_widths
from ngramd.shm.client.state import SLOT_MASK

engines = pytest.mark.parametrize("engine", ENGINES.values(), ids=list(ENGINES))


@functools.cache
def traffic(seed=0, mistakes=(0.02, 0.1, 0.3, 0.6)):
    """Each response copies passages of its prompt, more or less faithfully."""
    rng, requests = random.Random(seed), []
    for rate in itertools.islice(itertools.cycle(mistakes), 200):
        prompt, response = rng.choices(range(400), k=300), []
        while len(response) < 250:
            passage = prompt[rng.randrange(280) :][: rng.randint(3, 30)]
            response += [rng.randrange(400) if rng.random() < rate else one for one in passage]
        requests.append((prompt, response[: rng.randint(100, 250)]))
    return requests


@pytest.fixture(scope="module")
def fixed(daemon):
    return functools.cache(functools.partial(run_fixed, daemon.name, [traffic()]))


@engines
@pytest.mark.parametrize(("batch", "length"), [(1, 6000), (32, 1200)])
def test_it_is_within_3_percent_of_the_best_fixed_setting(daemon, fixed, engine, batch, length):
    with Simulation(daemon.name, engine=engine) as governed:
        steps = governed.run(traffic(), batch, length)
    assert over_the_best(steps, fixed(batch, length), engine) >= 0.97


@engines
def test_it_learns_as_well_if_every_step_has_a_prefill(daemon, fixed, engine):
    with Simulation(daemon.name, engine=engine, has_prefills=True) as governed:
        steps = governed.run(traffic(), 16, 1500)
    assert over_the_best(steps, fixed(16, 1500, has_prefills=True), engine) >= 0.97


@pytest.mark.parametrize(("cliff", "is_worth_padding"), [(1, False), (2, True)])
def test_it_fills_every_row_if_that_keeps_a_graph_that_is_worth_it(daemon, cliff, is_worth_padding):
    def engine(step):
        return (10 + count_tokens(step) / 8) * (1 if step.has_graph else cliff)

    with Simulation(daemon.name, engine=engine) as governed:
        governed.client.govern(Verifier({K: 64}))
        steps = governed.run(traffic(), 12, 700, in_steps=True)[-300:]
    share = sum(step.verified == 12 * K for step in steps) / len(steps)
    assert share > 0.9 if is_worth_padding else share < 0.2


@engines
@pytest.mark.parametrize(("old", "new", "length"), [(1, 32, 400), (32, 1, 800)])
def test_it_follows_a_change_of_load_within_200_steps(daemon, fixed, engine, old, new, length):
    with Simulation(daemon.name, engine=engine) as governed:
        governed.run(traffic(1), old, 300, in_steps=True)
        governed.run(traffic(2), new, 200, in_steps=True)
        steps = governed.run(traffic(), new, length)
    assert over_the_best(steps, fixed(new, length), engine) >= 0.97


@pytest.mark.parametrize("engine", [ENGINES["memory-bound"], ENGINES["compute-bound"]])
def test_it_trims_trees_as_well_as_the_best_fixed_setting(daemon, engine):
    fixed = run_fixed(daemon.name, [traffic()], 8, 2000, tree=True)
    with Simulation(daemon.name, engine=engine, tree=True) as governed:
        assert over_the_best(governed.run(traffic(), 8, 2000), fixed, engine) >= 0.97
        bins = governed.governor.calibration.bins
        assert all(alike.guesses for alike in bins[:4])
        assert all(abs(alike.correction) < 0.35 for alike in bins)


def test_it_stops_drafting_where_any_draft_is_too_costly_and_starts_again(daemon):
    def share_that_draft():
        steps = governed.run(traffic(), 8, 1500, in_steps=True)[-300:]
        return sum(step.verified > 0 for step in steps) / len(steps)

    surcharge = [30]
    with Simulation(
        daemon.name, engine=lambda step: 10 + surcharge[0] * (step.verified > 0)
    ) as governed:
        assert share_that_draft() < 0.1
        surcharge[0] = 0
        assert share_that_draft() > 0.9


def test_confidences_are_calibrated_to_the_traffic(daemon):
    """The model never accepts the draft, however long the copy, as under a repetition penalty."""

    def guesses_and_misses():
        request = client.open([*range(60), *range(39)], DraftOptions(drafter="suffix"))
        client.propose([request], [[39]], 1)
        untrimmed_len = client._state.owner.requests[request & SLOT_MASK].untrimmed_len
        client.propose([request], [[999]], 0)
        client.finish(request)
        return untrimmed_len

    with Simulation(daemon.name, engine=ENGINES["memory-bound"]) as governed:
        client = governed.client
        assert all(guesses_and_misses() for _ in range(300))
        request = client.open([*range(60), *range(39)], DraftOptions(drafter="suffix"))
        assert client.propose([request], [[39]], 1).confidences[0, 0] < 0.15
    with Simulation(daemon.name) as fixed:
        request = fixed.client.open([*range(60), *range(39)], DraftOptions(drafter="suffix"))
        assert fixed.client.propose([request], [[39]], 1).confidences[0, 0] > 0.8


def test_a_step_is_timed_unless_the_engine_skipped_one_or_may_have_been_idle(daemon):
    with Simulation(daemon.name, engine=ENGINES["in between"]) as governed:
        client, estimate = governed.client, governed.governor.costs.estimates[0]

        def is_timed(requests, k=4, steps=1, prefill_tokens=0):
            before = estimate.samples
            for _ in range(steps):
                client.describe_step(len(requests), 0, prefill_tokens)
            client.propose(requests, [[1]] * len(requests), k)
            return estimate.samples > before

        first, second, third = (client.open([1, 2]) for _ in range(3))
        assert [is_timed([first]), is_timed([first]), is_timed([first], k=0)] == [False, True, True]
        assert is_timed([first, second], prefill_tokens=2)
        assert [is_timed([first], steps=steps) for steps in (2, 0, 1)] == [False, False, True]
        assert not is_timed([third])


def test_a_pause_between_two_steps_is_part_of_neither(daemon):
    with Simulation(daemon.name, engine=ENGINES["in between"]) as governed:
        client, governor = governed.client, governed.governor
        request = client.open([1, 2])
        for pause_s in (0, 100):
            governor.ended_ns -= pause_s * 10**9
            client.note_start()
            client.describe_step(1, 0)
            client.propose([request], [[1]], 4)
        estimate = governor.costs.estimates[0]
        assert estimate.samples == 1
        assert math.exp(estimate.means.values[0]) < 50e9  # The first sample sets the level.


def test_a_batch_that_is_not_refilled_gets_a_higher_threshold(daemon):
    def threshold(requests):
        found = []
        for _ in range(20):
            governed.governor.ended_ns = 0  # It learns nothing more.
            client.describe_step(len(requests), 20)
            client.propose(requests, [[1]] * len(requests), 4)
            found.append(governed.governor.threshold)
        return sum(found)

    with Simulation(daemon.name, engine=ENGINES["in between"]) as governed:
        governed.run(traffic(), 20, 600, in_steps=True)
        client = governed.client
        requests = [client.open([2], DraftOptions(drafter="suffix")) for _ in range(23)]
        threshold(requests[:22])
        draining, refilled = threshold(requests[:20]), threshold(requests[3:])
    assert 1.2 * refilled < draining < 2 * refilled


def test_it_seldom_asks_where_the_wait_costs_more_than_the_drafts_gain(daemon):
    with Simulation(daemon.name, engine=ENGINES["memory-bound"]) as governed:
        governed.wait_s = 40
        steps = governed.run(traffic(), 16, 400, in_steps=True)
        assert 0 < sum(step.verified > 0 for step in steps[100:]) < 20
        governed.wait_s = 1
        steps = governed.run(traffic(), 16, 230, in_steps=True)
        assert sum(step.verified > 0 for step in steps[130:]) > 95


@pytest.mark.parametrize(
    ("k", "widths"),
    [(1, [0, 1]), (2, [0, 1, 2]), (4, [0, 1, 4]), (8, [0, 1, 3, 8]), (32, [0, 1, 3, 7, 15, 32])],
)
def test_widths_double_up_to_k(k, widths):
    assert choose_widths(k) == widths
