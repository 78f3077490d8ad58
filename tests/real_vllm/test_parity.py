"""In real vLLM, ngramd changes no output, and drafts exactly as vLLM's own `ngram` does."""

import pytest

from tests.real_vllm import rig
from tests.real_vllm.conftest import GENERATIONS, LONG, OTHER_V1_RELEASES, SHORT, WORKLOADS
from tests.real_vllm.engine import CROWDED_SALTS

pytestmark = pytest.mark.timeout(3600)

V1, V2 = "0.32.0", "0.36.0"

generations = pytest.mark.parametrize("version", GENERATIONS)
engines = pytest.mark.parametrize(
    ("version", "tp"), [(V1, 1), (V1, 2), *(pytest.param(V2, tp, marks=LONG) for tp in (1, 2))]
)


def workloads_at(version, tp):
    """On Triton's interpreter two ranks are slow, and only rank 0 tells the workloads apart."""
    return (*SHORT, "chunked") if (version, tp) == (V2, 2) else WORKLOADS


@pytest.fixture
def ours(run_engine, version, tp):
    return run_engine(version, "ngramd", tp, workloads_at(version, tp))


def assert_same_drafts(ours, theirs, workloads):
    for workload in workloads:
        assert ours[workload]["outputs"] == theirs[workload]["outputs"], workload
        assert ours[workload]["counts"] == theirs[workload]["counts"], workload
    assert all(ours[workload]["counts"]["drafted"] > 0 for workload in workloads)


def assert_hooked(ours, version):
    """The plug-in has passed on each request's salt, and stopped the starts that cannot work."""
    assert set(ours["crowded"]["salts"]) == set(CROWDED_SALTS)
    refusals = ours["refusals"]["outputs"]
    for device, name in {"npu": "Ascend", "tpu": "TPU", "hpu": "Gaudi"}.items():
        assert f"ngramd cannot draft on {name}" in refusals[device]
    assert ("ngramd cannot draft with pipeline" in refusals["stages"]) != rig.is_v2(version)
    assert refusals["another method"] == ""


@generations
def test_salts_reach_the_proposer_and_unsupported_engines_are_refused(run_engine, version):
    assert_hooked(run_engine(version, "ngramd", 1, WORKLOADS), version)


@engines
def test_greedy_output_equals_that_without_speculation(run_engine, ours, version, tp):
    plain = run_engine(version, None)
    for workload in set(workloads_at(version, tp)) - {"samples"}:
        assert ours[workload]["outputs"] == plain[workload]["outputs"] != [], workload
        assert ours[workload]["counts"]["accepted"] > 0, workload


@engines
def test_counts_equal_those_of_vllms_own_ngram(run_engine, ours, version, tp):
    # On V1, `ngram` matches whatever the row held before a prompt of embeddings.
    comparable = [w for w in workloads_at(version, tp) if version == V2 or w != "embedded"]
    assert_same_drafts(ours, run_engine(version, "ngram"), comparable)


def test_samples_of_one_prompt_are_drafted_for(run_engine):
    """V2 counts its filling as drafts, so there the comparison with its `ngram` shows this."""
    samples = run_engine(V1, "ngramd", 1, WORKLOADS)["samples"]
    assert [len(output) for output in samples["outputs"]] == [14] * 3
    assert samples["counts"]["drafts"] >= 3


@engines
def test_the_crowded_workload_really_is_preempted(ours):
    assert ours["crowded"]["counts"]["preemptions"] > 0


@engines
def test_one_rank_attaches_and_no_request_leaks(ours, version, tp):
    for workload in workloads_at(version, tp):
        status = ours[workload]["status"]
        assert len(status["clients"]) == 1
        assert sum(worker["requests"] for worker in status["workers"]) == 0, workload


@LONG
def test_ranks_with_schedulers_of_their_own_all_get_the_drafts(run_engine):
    both = run_engine(V1, "ngramd", 2, SHORT, torchrun=True)
    assert len(both) == 2
    for rank in both:
        assert_same_drafts(rank, run_engine(V1, "ngram"), SHORT)


@LONG
@pytest.mark.parametrize(("version", "yardstick"), [(V1, V1), ("0.34.0", V2)])
def test_a_k_that_changes_from_step_to_step_is_followed(run_engine, version, yardstick):
    """To spare an engine, this is also the test of the first release with the V2 hook."""
    ours = run_engine(version, "ngramd", 1, SHORT, dynamic_k=True)
    assert_same_drafts(ours, run_engine(yardstick, "ngram", 1, SHORT, dynamic_k=True), SHORT)
    assert ours["crowded"]["counts"] != run_engine(yardstick, "ngram")["crowded"]["counts"]
    assert_hooked(ours, version)
    assert sum(worker["requests"] for worker in ours["crowded"]["status"]["workers"]) == 0


@pytest.mark.parametrize("release", OTHER_V1_RELEASES)
def test_the_releases_that_rl_frameworks_pin_and_the_last_with_the_v1_hook_work_too(
    run_engine, release
):
    ours = run_engine(release, "ngramd", 1, SHORT)
    assert_same_drafts(ours, run_engine(V1, "ngram"), SHORT)
    assert_hooked(ours, release)
    assert sum(worker["requests"] for worker in ours["crowded"]["status"]["workers"]) == 0
