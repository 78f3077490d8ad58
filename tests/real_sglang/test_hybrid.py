"""Real SGLang's EAGLE worker with ngramd beside its head. Most workloads dictate their widths."""

import json
from pathlib import Path

import pytest

from ngramd.integration.sglang.flags import environment
from tests.real_sglang import rig
from tests.real_sglang.beside_head import HEAD_LEN, TOKENS, is_drafted
from tests.support.processes import mortal_daemon

pytestmark = pytest.mark.timeout(1800)

ENGINE = rig.ON_A_CPU | {"dtype": "float32", "skip_tokenizer_init": True, "log_level": "info"}
ENGINE |= {"max_total_tokens": 2048, "chunked_prefill_size": 32, "max_running_requests": 4}
ENGINE |= {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1}
ENGINE |= {"speculative_num_steps": HEAD_LEN, "speculative_num_draft_tokens": HEAD_LEN + 1}


ON_A_GPU = {"RIG_OVERLAP": "1", "RIG_GRAPHS": "1"}
RETRACTING = {"SGLANG_TEST_RETRACT": "1"}
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
EAGLE3 = {"speculative_algorithm": "EAGLE3", "speculative_draft_load_format": "dummy"}
BRIEF = ["alone", "repeated", "staggered", "sampled"]
MAIN = [*BRIEF, "recapture", "shared", "governed", "at_the_contexts_end", "counters", "killed"]
# Each has its workloads, its variables and its arguments.
HYBRIDS = {
    "overlapped": (MAIN, ON_A_GPU | RETRACTING, {"cuda_graph_bs_decode": [1, 2, 4]}),
    "two ranks": (MAIN, TWO_RANKS | RETRACTING, {"tp_size": 2, "speculative_algorithm": "NEXTN"}),
    "EAGLE3": (
        BRIEF,
        {"RIG_OVERLAP": "1"},
        EAGLE3 | {"enable_mixed_chunk": True, "page_size": 16},
    ),
    "adaptive": (
        BRIEF,
        {"RIG_OVERLAP": "1"},
        {"speculative_adaptive": True, "disable_decode_cuda_graph": True}
        | {"speculative_adaptive_config": str(Path(__file__).with_name("adaptive_steps.json"))},
    ),
    "DP attention": (
        BRIEF,
        TWO_RANKS,
        EAGLE3 | {"tp_size": 2, "attn_dp_size": 2, "max_running_requests": 8},
    ),
}
SHORT, *LONG = HYBRIDS
KINDS = [SHORT, *(pytest.param(kind, marks=pytest.mark.long) for kind in LONG)]
in_every_engine = pytest.mark.parametrize("found", KINDS, indirect=True)
at_tp_1_and_2 = pytest.mark.parametrize("found", KINDS[:2], indirect=True)
with_graphs = pytest.mark.parametrize("found", KINDS[:1], indirect=True)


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
def found(request, tmp_path_factory):
    """Run one kind of hybrid, with a daemon of its own that it may kill."""
    workloads, variables, arguments = HYBRIDS[request.param]
    with mortal_daemon() as name:
        out = tmp_path_factory.mktemp("engine") / "results"
        return run_engine(out, workloads, name, variables, **arguments) | arguments


def list_answers(found):
    if isinstance(found, dict) and "tokens" in found:
        return [found]
    parts = found.values() if isinstance(found, dict) else found if isinstance(found, list) else ()
    return [answer for part in parts for answer in list_answers(part)]


def steps_of(answers):
    return [answer["steps"] for answer in answers]


@in_every_engine
def test_greedy_output_and_all_logprobs_equal_plain_decodings(found):
    for answer in list_answers(found | {"sampled": None}):
        assert answer["tokens"] == answer["greedy tokens"]
    assert max(answer["logprob error"] or 0 for answer in list_answers(found)) < 1e-3
    assert "Traceback" not in found["log"]


@in_every_engine
def test_a_repeated_request_takes_fewer_steps_than_with_the_head_alone(found):
    alone, (_, again) = found["alone"], found["repeated"]
    assert all(map(int.__lt__, steps_of(again), steps_of(alone)))


@in_every_engine
def test_a_seeds_sample_does_not_depend_on_the_drafts(found):
    for first, again in zip(*found["sampled"], strict=True):
        assert first["greedy tokens"] != first["tokens"] == again["tokens"]
        assert again["steps"] < first["steps"]


@at_tp_1_and_2
def test_every_rank_runs_the_dictated_widths_through_retractions(found):
    answers = found["repeated"][0]
    ranks = found.get("tp_size", 1)
    assert [widths[:6] for widths in answers[0]["widths"]] == [[7, 3, 32, 3, 15, 7]] * ranks
    assert any(answer["retractions"] for answer in answers)


@at_tp_1_and_2
def test_the_head_is_as_good_after_wide_steps_as_after_its_own(found):
    assert found["shared"]["limited"]["widths"][0][:4] == [15] * 4
    assert found["shared"]["limited"]["steps"] == found["alone"][0]["steps"] < TOKENS / 2


@at_tp_1_and_2
def test_a_requests_namespace_prediction_and_limit_apply(found):
    helped = [name for name, answer in found["shared"].items() if is_drafted(answer)]
    assert helped == ["again", "predicted"]


@at_tp_1_and_2
def test_the_governor_widens_the_steps_of_a_repeated_request(found):
    answers = found["governed"]
    assert is_drafted(answers[-1])
    assert all(answer["widths"][0] == answer["widths"][-1] for answer in answers)
    assert 0 < found["counters"]["by the head"] < found["counters"]["accepted"]


@at_tp_1_and_2
def test_once_the_daemon_is_killed_the_head_drafts_alone(found):
    during, after = found["killed"].values()
    assert len(during["tokens"]) == 4 * TOKENS
    assert steps_of(after) == steps_of(found["alone"])
    assert set(after[-1]["widths"][0]) == {HEAD_LEN}


@with_graphs
def test_a_request_may_be_as_long_as_with_the_head_alone(found):
    (answer,) = found["at_the_contexts_end"]
    assert len(answer["tokens"]) == TOKENS
    assert (answer["widths"][0][0], answer["widths"][0][-1]) == (15, HEAD_LEN)


@with_graphs
def test_the_model_and_the_head_have_graphs_for_each_width(found):
    log = found["log"]
    for nodes in (4, 8, 16, 33):
        assert log.count(f"captured {nodes} nodes for [1, 2, 4]") == 2  # With a recapture.
        assert log.count(f"the head captured {nodes} for [1, 2, 4]") == 1


@pytest.mark.long
@with_graphs
def test_with_no_drafts_of_its_own_it_takes_the_steps_of_sglangs_own_worker(found, tmp_path):
    stock = run_engine(tmp_path / "results", ["alone"])
    assert "ngramd attached" not in stock["log"]
    assert steps_of(stock["alone"]) == steps_of(found["killed"]["after"])
