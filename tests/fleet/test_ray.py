"""A fleet on a real Ray of two nodes."""

import pytest

from benchmarks.fleet_servers import log_actors, running_ray
from ngramd.shm.admin.control import read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from tests.fleet.hosts import (
    await_holding,
    await_more,
    await_problem,
    check_sharing,
    steady_traffic,
)
from tests.support.corpus import add
from tests.support.processes import freeze, kill, thaw, wait_until


@pytest.fixture(scope="module")
def ray_url():
    with running_ray(nodes=2) as address:
        yield f"ray://{address}"


def test_hosts_share_and_forget(host, ray_url, monkeypatch, checkout_at_the_root):
    monkeypatch.setenv("RAY_ADDRESS", ray_url.removeprefix("ray://"))
    check_sharing(host, "ray://auto")


def test_a_frozen_or_killed_actor_costs_no_step_and_loses_no_forget(host, ray_url, tmp_path):
    before, url = log_actors(), f"{ray_url}#faults"
    names = [host(url), host(url)]
    add(names[0], ("acme", [1]))
    await_holding([names[1], away := host(url, state_dir=str(tmp_path))], [("acme", [1])])
    stop_daemon(away)
    forget_namespace(names[0], "acme")
    (actor,) = log_actors() - before
    with steady_traffic(names) as responses:
        freeze(actor)
        await_problem(names[0])
        thaw(actor)
        wait_until(lambda: not read_status(names[0]).fleet.problem)
        kill(actor)
        wait_until(lambda: log_actors() - before - {actor}, 60)
        await_more(responses)
    await_holding([*names, host(url, state_dir=str(tmp_path))], responses)
