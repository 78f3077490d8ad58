"""The live speed-up, on engines whose step times are a formula, so that the truth is known."""

import itertools
import logging
import os
import random
import re
from types import SimpleNamespace

import pytest

from benchmarks.engine.simulation import ENGINES, Simulation, speed
from ngramd.integration.core import speed_log
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.counters import age_speedup
from ngramd.shm.admin.switches import Switch, set_switch
from ngramd.shm.wire.layout import NamedCounters
from tests.support.processes import ngramd, unique_name, wait_until
from tests.support.suffix_traffic import forked_text, novel_text, suffix


def repetitive():
    """The responses differ in length, or a batch would end all at once, as an offline job does."""
    texts = [forked_text(random.Random(seed), 300 + seed * 37 % 200) for seed in range(40)]
    return [(text[:200], text[200:]) for text in texts]


class Paced(Simulation):
    """A real step leaves the workers time to answer shadow mode's asks. These steps take none."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._workers = self.client._attachment._bindings[-1].segment.control.workers[:3]
        self._drafts_before = self._count_drafts()
        if self._prefills:  # Two steps in 16 then have all the prompts' tokens.
            shares = itertools.cycle([0] * 7 + [4] + [0] * 7 + [12])
            self._prefills = SimpleNamespace(expovariate=lambda _: next(shares))

    def _count_drafts(self):
        return sum(worker.counters.drafts for worker in self._workers)

    def _step(self, *arguments):
        asks = sum(lane.shadow_asks for lane in self.client._attachment.state.owner.lanes[:3])
        while self._count_drafts() - self._drafts_before < asks:
            os.sched_yield()
        return super()._step(*arguments)


def run(daemon, engine, mode, batch, **settings):
    """Return the engine's real speed, and the speed-up that it reports once it has warmed up."""
    label = unique_name()
    set_switch(daemon.name, label, Switch(mode))
    with Paced(daemon.name, 0, ENGINES[engine], engine_name=label, **settings) as simulation:
        simulation.run(repetitive(), batch, 800)
        before = read_status(daemon.name).by_engine[label]
        steps = simulation.run(repetitive(), batch, 800)
    usage = read_status(daemon.name).by_engine[label]
    set_switch(daemon.name, label, None)
    assert mode == "on" or usage.accepted_tokens == usage.drafted_tokens == 0
    assert (usage.speedup is None) == (mode == "off")
    estimate = usage.speedup and (usage.without_s - before.without_s) / (
        usage.with_s - before.with_s
    )
    return speed(steps, ENGINES[engine]), estimate


@pytest.mark.parametrize("engine", ["memory-bound", "in between", "compute-bound"])
@pytest.mark.parametrize(("batch", "has_prefills"), [(1, False), (16, False), (16, True)])
def test_the_estimate_is_near_the_real_speed_up(daemon, engine, batch, has_prefills):
    plain, _ = run(daemon, engine, "off", batch, has_prefills=has_prefills)
    fast, estimate = run(daemon, engine, "on", batch, has_prefills=has_prefills)
    assert estimate == pytest.approx(fast / plain, rel=0.1)


@pytest.mark.parametrize("engine", ["memory-bound", "in between", "compute-bound"])
def test_shadow_mode_predicts_it_from_the_cost_of_prefills(daemon, engine):
    plain, estimate = run(daemon, engine, "shadow", 16, has_prefills=True)
    fast, _ = run(daemon, engine, "on", 16, has_prefills=True)
    assert estimate == pytest.approx(fast / plain, rel=0.15)


def test_a_batch_that_runs_out_gains_only_what_its_slowest_request_does(daemon):
    label, text = unique_name(), novel_text(600)
    copies = [(text, text)] * 7
    with Simulation(daemon.name, 0, ENGINES["memory-bound"], engine_name=label) as simulation:
        simulation.run(repetitive(), 8, 1500)
        before = read_status(daemon.name).by_engine[label]
        simulation.run([*copies, ([1], novel_text(600, seed=1))], 8, 599, refills=False)
    usage = read_status(daemon.name).by_engine[label]
    ratio = (usage.without_s - before.without_s) / (usage.with_s - before.with_s)
    assert ratio == pytest.approx(1, abs=0.15)


def test_each_tenant_has_a_speed_up_of_its_own(daemon):
    text, names = novel_text(600), [unique_name(), unique_name()]
    novel = [([1], novel_text(300, seed)) for seed in range(1, 9)]
    with Simulation(daemon.name, 0, ENGINES["memory-bound"]) as simulation:
        for name, requests in zip(names, ([(text, text)], novel), strict=True):
            simulation._options = suffix(name)
            simulation.run(requests, 2, 300, in_steps=True)
    copying, other = (read_status(daemon.name).by_namespace[name].speedup for name in names)
    assert copying > 6
    assert other == pytest.approx(1, abs=0.05)
    assert f"{copying:.2f}x" in ngramd("status", "--name", daemon.name).stdout


def test_an_engine_that_loses_by_waiting_shows_it_in_its_log(daemon, monkeypatch, caplog):
    monkeypatch.setattr(speed_log, "INTERVAL_S", 0)
    logger = logging.getLogger("engine")
    with (
        caplog.at_level(logging.INFO),
        Simulation(daemon.name, 0, ENGINES["compute-bound"]) as simulation,
        speed_log.logging_speed(simulation.client, logger),
    ):
        simulation.wait_s = 1000
        simulation.run([([1], novel_text(300))], 1, 300)
        found = wait_until(
            lambda: re.search(r"makes this engine about ([\d.]+) times", caplog.text)
        )
    assert float(found[1]) < 0.8


def test_old_steps_fade_and_keep_their_ratio():
    counters = NamedCounters(with_ns=1000, without_ns=3000)
    age_speedup(counters, 100)
    assert (counters.past_with_ns, counters.past_without_ns) == (900, 2700)
