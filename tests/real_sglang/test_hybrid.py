"""Real SGLang's EAGLE worker with ngramd beside its head. Most workloads dictate their widths."""

import functools
import json
import os

import pytest

from ngramd.integration.sglang.flags import environment
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.launch import launch
from ngramd.shm.segment.file import remove_if_dead
from tests.real_sglang import rig
from tests.real_sglang.beside_head import HEAD_LEN, TOKENS, is_drafted
from tests.support.processes import unique_name, wait_until

pytestmark = pytest.mark.timeout(1800)

ENGINE = rig.ON_A_CPU | {"dtype": "float32", "skip_tokenizer_init": True, "log_level": "info"}
ENGINE |= {"max_total_tokens": 2048, "chunked_prefill_size": 32, "max_running_requests": 4}
ENGINE |= {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1}
ENGINE |= {"speculative_num_steps": HEAD_LEN, "speculative_num_draft_tokens": HEAD_LEN + 1}


ON_A_GPU = {"RIG_OVERLAP": "1", "RIG_GRAPHS": "1"}
RETRACTING = {"SGLANG_TEST_RETRACT": "1"}
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
BRIEF = ["alone", "repeated", "staggered", "sampled"]
MAIN = [*BRIEF, "recapture", "shared", "governed", "at_the_contexts_end", "counters", "killed"]
# Each has its workloads, its variables and its arguments.
HYBRIDS = {
    "overlapped": (MAIN, ON_A_GPU | RETRACTING, {"cuda_graph_bs_decode": [1, 2, 4]}),
    "two ranks": (MAIN, TWO_RANKS | RETRACTING, {"tp_size": 2, "speculative_algorithm": "NEXTN"}),
    "EAGLE3": (
        BRIEF,
        {"RIG_OVERLAP": "1"},
        {"speculative_algorithm": "EAGLE3", "speculative_draft_load_format": "dummy"}
        | {"enable_mixed_chunk": True, "page_size": 16},
    ),
    "adaptive": (BRIEF, {"RIG_OVERLAP": "1"}, {"speculative_adaptive": True}),
}
SHORT_AND_LONG = ["overlapped", pytest.param("two ranks", marks=pytest.mark.long)]
OTHERS = [pytest.param(kind, marks=pytest.mark.long) for kind in ("EAGLE3", "adaptive")]


def run_engine(out, workloads, daemon=None, variables=(), **arguments):
    """With the name of a `daemon` it is a hybrid. Return its results, and its log."""
    options = {"hybrid": True, "name": daemon, "deadline_ms": None} if daemon else {}
    variables = rig.CPU_VARIABLES | environment(options) | {"RIG_HEAD": "1"} | dict(variables)
    job = {"engine": ENGINE | arguments, "workloads": workloads, "daemon": daemon, "out": str(out)}
    ran = rig.run_python(
        "-m", "tests.real_sglang.beside_head", json.dumps(job), variables=variables
    )
    return json.loads(out.read_text()) | {"log": ran.stdout + ran.stderr}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Run each kind of engine once, with a daemon of its own that it may kill."""

    @functools.cache
    def run(kind):
        (workloads, variables, arguments), name = HYBRIDS[kind], unique_name()
        supervisor = launch(DaemonConfig(name, 1, corpus_bytes=32 << 20, owner_pid=os.getpid()))
        try:
            out = tmp_path_factory.mktemp("engine") / "results"
            return run_engine(out, workloads, name, variables, **arguments)
        finally:
            supervisor.terminate()
            supervisor.wait()
            wait_until(lambda: remove_if_dead(name))

    return run


def list_answers(found):
    if isinstance(found, dict) and "tokens" in found:
        return [found]
    parts = found.values() if isinstance(found, dict) else found if isinstance(found, list) else ()
    return [answer for part in parts for answer in list_answers(part)]


def steps_of(answers):
    return [answer["steps"] for answer in answers]


@pytest.mark.parametrize("kind", SHORT_AND_LONG + OTHERS)
def test_greedy_output_and_all_logprobs_equal_plain_decodings(hybrid, kind):
    found = hybrid(kind)
    for answer in list_answers(found | {"sampled": None}):
        assert answer["tokens"] == answer["greedy tokens"]
    assert max(answer["logprob error"] or 0 for answer in list_answers(found)) < 1e-3
    assert "Traceback" not in found["log"]


@pytest.mark.parametrize("kind", SHORT_AND_LONG + OTHERS)
def test_a_repeated_request_takes_fewer_steps_than_with_the_head_alone(hybrid, kind):
    alone, (_, again) = hybrid(kind)["alone"], hybrid(kind)["repeated"]
    assert all(map(int.__lt__, steps_of(again), steps_of(alone)))


@pytest.mark.parametrize("kind", SHORT_AND_LONG + OTHERS)
def test_a_seeds_sample_does_not_depend_on_the_drafts(hybrid, kind):
    for first, again in zip(*hybrid(kind)["sampled"], strict=True):
        assert first["greedy tokens"] != first["tokens"] == again["tokens"]
        assert again["steps"] < first["steps"]


@pytest.mark.parametrize("kind", SHORT_AND_LONG)
def test_every_rank_runs_the_dictated_widths_through_retractions(hybrid, kind):
    answers = hybrid(kind)["repeated"][0]
    ranks = HYBRIDS[kind][2].get("tp_size", 1)
    assert [widths[:6] for widths in answers[0]["widths"]] == [[7, 3, 32, 3, 15, 7]] * ranks
    assert any(answer["retractions"] for answer in answers)


@pytest.mark.parametrize("kind", SHORT_AND_LONG)
def test_the_head_is_as_good_after_wide_steps_as_after_its_own(hybrid, kind):
    found = hybrid(kind)
    assert found["shared"]["limited"]["widths"][0][:4] == [15] * 4
    assert found["shared"]["limited"]["steps"] == found["alone"][0]["steps"] < TOKENS / 2


@pytest.mark.parametrize("kind", SHORT_AND_LONG)
def test_a_requests_namespace_prediction_and_limit_apply(hybrid, kind):
    helped = [name for name, answer in hybrid(kind)["shared"].items() if is_drafted(answer)]
    assert helped == ["again", "predicted"]


@pytest.mark.parametrize("kind", SHORT_AND_LONG)
def test_the_governor_widens_the_steps_of_a_repeated_request(hybrid, kind):
    answers = hybrid(kind)["governed"]
    assert is_drafted(answers[-1])
    assert all(answer["widths"][0] == answer["widths"][-1] for answer in answers)
    assert 0 < hybrid(kind)["counters"]["by the head"] < hybrid(kind)["counters"]["accepted"]


@pytest.mark.parametrize("kind", SHORT_AND_LONG)
def test_once_the_daemon_is_killed_the_head_drafts_alone(hybrid, kind):
    during, after = hybrid(kind)["killed"].values()
    assert len(during["tokens"]) == 4 * TOKENS
    assert steps_of(after) == steps_of(hybrid(kind)["alone"])
    assert set(after[-1]["widths"][0]) == {HEAD_LEN}


def test_a_request_may_be_as_long_as_with_the_head_alone(hybrid):
    (answer,) = hybrid("overlapped")["at_the_contexts_end"]
    assert len(answer["tokens"]) == TOKENS
    assert (answer["widths"][0][0], answer["widths"][0][-1]) == (15, HEAD_LEN)


def test_the_model_and_the_head_have_graphs_for_each_width(hybrid):
    log = hybrid("overlapped")["log"]
    for nodes in (4, 8, 16, 33):
        assert log.count(f"captured {nodes} nodes for [1, 2, 4]") == 2  # With a recapture.
        assert log.count(f"the head captured {nodes} for [1, 2, 4]") == 1


@pytest.mark.long
def test_with_no_drafts_of_its_own_it_takes_the_steps_of_sglangs_own_worker(hybrid, tmp_path):
    stock = run_engine(tmp_path / "results", ["alone"])
    assert "ngramd attached" not in stock["log"]
    assert steps_of(stock["alone"]) == steps_of(hybrid("overlapped")["killed"]["after"])
