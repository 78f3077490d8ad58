"""The live speed-up, on engines whose step times are a formula, so that the truth is known."""

import random

import pytest

from benchmarks.engine.simulation import ENGINES, Simulation, speed
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.counters import age_speedup
from ngramd.shm.admin.switches import Switch, set_switch
from ngramd.shm.wire.layout import NamedCounters
from tests.support.processes import unique_name
from tests.support.suffix_traffic import forked_text


def repetitive():
    texts = [forked_text(random.Random(seed), 400) for seed in range(40)]
    return [(text[:200], text[200:]) for text in texts]


def run(daemon, engine, mode, batch, requests=None, **settings):
    """Return the engine's real speed, and its counters."""
    label = unique_name()
    set_switch(daemon.name, label, Switch(mode))
    with Simulation(daemon.name, 0, ENGINES[engine], engine_name=label, **settings) as simulation:
        steps = simulation.run(requests or repetitive(), batch, 1500)
    usage = read_status(daemon.name).by_engine[label]
    set_switch(daemon.name, label, None)
    return speed(steps, ENGINES[engine]), usage


@pytest.mark.parametrize("engine", ["memory-bound", "in between", "compute-bound"])
@pytest.mark.parametrize(("batch", "has_prefills"), [(1, False), (16, False), (16, True)])
def test_the_estimate_is_near_the_real_speed_up(daemon, engine, batch, has_prefills):
    plain, off = run(daemon, engine, "off", batch, has_prefills=False)
    fast, usage = run(daemon, engine, "on", batch, has_prefills=False)
    assert (off.speedup, off.accepted_tokens) == (None, 0)
    assert usage.without_s / usage.with_s == pytest.approx(fast / plain, rel=0.1)
    assert usage.draft_len <= 8
    assert usage.verify_cost > 0


def test_old_steps_fade_and_keep_their_ratio():
    counters = NamedCounters(with_ns=1000, without_ns=3000)
    age_speedup(counters, 100)
    assert (counters.past_with_ns, counters.past_without_ns) == (900, 2700)
