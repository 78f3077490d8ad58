"""The governor sets how much vLLM's V2 runner verifies."""

import json
import statistics

import pytest

from tests.real_vllm import rig
from tests.real_vllm.conftest import LONG
from tests.support.processes import run

pytestmark = [
    pytest.mark.timeout(3600),
    pytest.mark.parametrize("version", ["0.36.0"], scope="module"),
]


@pytest.fixture(scope="module")
def scheduled(version, daemon):
    """The scheduler is real, and so are the adapter and the daemon. The device is simulated."""
    command = [rig.PROGRAMS / "python", "-m", "tests.real_vllm.scheduling", daemon.name]
    printed = run(*command, env=rig.environment(version), timeout_s=900).stdout
    return json.loads(printed.splitlines()[-1])


def lengths(steps, requests=None):
    rows = (row for step in steps for row in step.items())
    return [length for request, length in rows if requests is None or int(request) in requests]


def test_the_verified_length_falls_to_0_and_rises_again_under_async_scheduling(scheduled):
    steps = scheduled["changing_traffic"]
    assert statistics.mean(lengths(steps, range(16, 32))) > 5
    assert lengths(steps, range(64, 80)).count(0) > 0.75 * len(lengths(steps, range(64, 80)))
    assert statistics.mean(lengths(steps, range(112, 128))) > 5


def test_a_request_that_copies_gets_more_than_its_neighbour_that_does_not(scheduled):
    steps = scheduled["mixed_traffic"]
    copying, novel = (statistics.mean(lengths(steps, range(first, 48, 2))) for first in (16, 17))
    assert copying > 6
    assert novel < 1


def test_a_users_own_scheduler_runs_and_their_table_is_the_ceiling(scheduled):
    result = scheduled["own_class_and_table"]
    assert result["own steps"] == len(result["steps"])
    assert max(lengths(result["steps"])) == 5
    assert result["query lens"] == {"1": 256, "2": 256, "4": 256, "6": 256, "8": 2, "17": 2}


def test_a_scheduler_that_cannot_be_governed_is_refused(scheduled):
    assert "derives from vLLM's Scheduler, and dict does not" in scheduled["foreign_class"]


def test_a_request_with_a_limit_of_0_has_nothing_verified(scheduled):
    assert [set(lengths(steps)) for steps in scheduled["limited"]] == [{0}, {0}]


def test_a_fixed_min_confidence_keeps_vllms_fixed_k(scheduled):
    assert set(lengths(scheduled["ungoverned"]["steps"])) == {0, 5}
    assert list(scheduled["ungoverned"]["query lens"]) == ["6"]


def test_adaptive_verification_gets_all_that_fits_the_token_budget(scheduled):
    assert scheduled["adaptive"] == [32, 8192 // 512 - 1]


def test_replicas_in_lockstep_agree_on_a_width(scheduled):
    assert scheduled["lockstep"] == [3, 0, 0]


def test_each_width_has_graphs_and_their_number_is_bounded(scheduled):
    plain, _suffix, _short, ours = scheduled["graphs"]
    assert list(ours) == ["1", "2", "4", "8", "16", "33"]
    assert max(ours["1"]) == max(plain["1"])
    assert sum(map(len, ours.values())) < 4 * len(plain["1"])


def test_a_recurrent_model_reserves_states_for_at_most_8_positions(scheduled):
    assert list(scheduled["recurrent"]) == ["9"]


def test_the_switch_sets_the_verified_lengths_with_the_governor_and_without(scheduled):
    for periods in scheduled["switched"]:
        assert [max(lengths(steps)) for steps in periods] == [0, 32, 0, 3, 0]


def test_a_hybrid_verifies_the_heads_positions_always_and_ours_where_they_pay(scheduled):
    steps = scheduled["hybrid"]["steps"]
    assert statistics.mean(lengths(steps, range(16, 24))) > 8
    novel = [length for length in lengths(steps, range(64, 88)) if length]  # 0 is a prefill.
    assert min(novel) == 3
    assert novel.count(3) > 0.9 * len(novel)


def test_a_hybrid_has_graphs_from_the_heads_length_up_and_keeps_the_heads_table(scheduled):
    result = scheduled["hybrid"]
    plain, tabled = result["query lens"]
    assert plain == {"4": 256, "8": 256, "16": 256, "33": 256}
    assert tabled == {"1": 256, "2": 8, "4": 2, "8": 8, "16": 8, "33": 8}
    assert result["lookahead"] == 3
    assert "recurrent state" in result["recurrent"]
    assert "prefill_skip_draft_verification" in result["refusal"]


@LONG
@pytest.mark.parametrize(("tp", "torchrun"), [(1, False), (2, False), (2, True)])
def test_so_it_does_in_a_real_engine_whose_output_stays_the_same(run_engine, version, tp, torchrun):
    workloads = ("repetitive", "penalized", "repetitive_again")
    ours = run_engine(version, "ngramd", tp, workloads, torchrun=torchrun, k=32, drafter="suffix")
    plain = run_engine("0.32.0", None, 1, workloads)
    for rank in ours if torchrun else [ours]:
        for workload in workloads:
            assert rank[workload]["outputs"] == plain[workload]["outputs"]
        assert max(rank["repetitive"]["verified"]) > 4
        assert not any(rank["penalized"]["verified"][-4:])
        assert max(rank["repetitive_again"]["verified"]) > 4
