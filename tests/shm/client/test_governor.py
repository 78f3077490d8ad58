"""Test the governor on simulated engines and synthetic traffic."""

import functools
import itertools
import random

import pytest

from benchmarks.engine.simulation import ENGINES, Simulation, over_the_best, run_fixed
from ngramd.shm import DraftOptions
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
    return functools.cache(lambda batch, length: run_fixed(daemon.name, [traffic()], batch, length))


@engines
@pytest.mark.parametrize(("batch", "length"), [(1, 6000), (32, 1200)])
def test_it_is_within_3_percent_of_the_best_fixed_setting(daemon, fixed, engine, batch, length):
    with Simulation(daemon.name, engine=engine) as governed:
        steps = governed.run(traffic(), batch, length)
    assert over_the_best(steps, fixed(batch, length), engine) >= 0.97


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
        return sum(step.drafted > 0 for step in steps) / len(steps)

    surcharge = [30]
    with Simulation(daemon.name, engine=lambda _, n: 10 + surcharge[0] * (n > 0)) as governed:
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


def test_steps_with_a_prefill_or_after_a_skipped_one_are_not_timed(daemon):
    with Simulation(daemon.name, engine=ENGINES["in between"]) as governed:
        client, estimate = governed.client, governed.governor.costs.estimates[0]

        def is_timed(requests, k=4):
            before = estimate.samples
            client.propose(requests, [[1]] * len(requests), k)
            return estimate.samples > before

        first, second = (client.open([1, 2], DraftOptions(drafter="suffix")) for _ in range(2))
        assert [is_timed([first]), is_timed([first])] == [False, True]
        assert [is_timed([first, second]), is_timed([second])] == [False, True]
        assert [is_timed([first]), is_timed([first])] == [False, True]
        assert not is_timed([first], k=0)
        assert [is_timed([first]), is_timed([first])] == [False, True]
        client.flush()
        assert [is_timed([first]), is_timed([first])] == [False, True]


def test_a_batch_that_is_not_refilled_gets_a_higher_threshold(daemon):
    def threshold(requests):
        found = []
        for _ in range(20):
            governed.governor.ended_ns = 0  # It learns nothing more.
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


@pytest.mark.parametrize("seed", range(6))
def test_no_noise_makes_a_token_seem_much_costlier_than_a_row(daemon, seed):
    """Otherwise the governor would draft too little ever to learn better."""
    with Simulation(daemon.name, engine=ENGINES["compute-bound"], seed=seed) as governed:
        governed.run(traffic(), 48, 40, in_steps=True)
        estimate = governed.governor.costs.estimates[governed.governor.costs.last_range]
        per_token = estimate.means[2] / (1 - estimate.means[2] * estimate.usual)
    assert 0 < per_token / (48 + 32) < 1.51 / 48


def test_it_seldom_asks_where_the_wait_costs_more_than_the_drafts_gain(daemon):
    """This engine takes no time at all, so on any host the round trip is the larger part."""
    with Simulation(daemon.name, engine=lambda _batch, _drafted: 1e-9) as governed:
        steps = governed.run(traffic(), 16, 400, in_steps=True)
    assert 0 < sum(step.drafted > 0 for step in steps[100:]) < 60
