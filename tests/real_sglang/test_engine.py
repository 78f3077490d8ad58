"""Real SGLang's scheduler and worker, with ngramd's trees.

Most workloads dictate a width that changes at every step, or a fixed one: see `engine.main`.
"""

import json
import re

import pytest

from ngramd.integration.sglang.flags import OPTIONS_VARIABLE
from ngramd.integration.vllm.flags import engine_arguments
from ngramd.integration.vllm.generations import Generation
from ngramd.shm.admin.control import read_status
from tests.real_sglang import rig
from tests.real_sglang.engine import NOVEL_PROMPT, SALTS, SAMPLINGS, TOKENS, is_drafted, is_plain
from tests.real_vllm import rig as vllm_rig
from tests.support.corpus import list_sizes
from tests.support.processes import run, segments, wait_until

pytestmark = pytest.mark.timeout(1800)

GREEDY = ["plain", "stopped", "constrained"]
EXACT = ["sampled", "at_the_contexts_end"]
MANY, FEW = TOKENS * 2 // 3, TOKENS // 3  # Steps.
RETRACTING = rig.CPU_VARIABLES | {"SGLANG_TEST_RETRACT": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
ANSWER_IN_VLLM = """
import json, sys, vllm
engine = vllm.LLM(**json.loads(sys.argv[1]), dtype="float32", enforce_eager=True, max_model_len=128)
sampling = vllm.SamplingParams(temperature=0, max_tokens=int(sys.argv[3]))
engine.generate({"prompt": sys.argv[2], "cache_salt": sys.argv[4]}, sampling)
print("tokens:", list(engine.generate([sys.argv[2]], sampling)[0].outputs[0].token_ids))
"""


def tokens_of(answers):
    return [answer["tokens"] for answer in answers]


@pytest.fixture(scope="module")
def run_engine(tmp_path_factory):
    def run_on_a_cpu(*arguments, **options):
        out = tmp_path_factory.mktemp("engine") / "results"
        options |= {"enable_return_hidden_states": True}
        return rig.run_engine(out, *arguments, **rig.ON_A_CPU, **options)

    return run_on_a_cpu


@pytest.fixture(scope="module")
def undrafted(run_engine):
    return run_engine([*GREEDY, *EXACT, "novel", "noise", "request_limit"])


@pytest.fixture(scope="module")
def vllms_answer(daemon):
    options = {"name": daemon.name, "namespace": "team", "deadline_ms": None}
    engine = json.dumps({"model": rig.MODEL, **engine_arguments(Generation.V1, 4, options)})
    command = [vllm_rig.PROGRAMS / "python", "-c", ANSWER_IN_VLLM, engine, NOVEL_PROMPT, TOKENS]
    printed = run(*command, SALTS[0], env=vllm_rig.environment("0.32.0"), timeout_s=900).stdout
    return json.loads(re.search("^tokens: (.*)", printed, re.M)[1])


@pytest.fixture(scope="module")
def drafted(run_engine, daemon, vllms_answer):
    # No deadline: here the model keeps the cores busy.
    options = {"name": daemon.name, "namespace": "team", "deadline_ms": None}
    workloads = [*GREEDY, *EXACT, "novel", "shared", "salted", "request_limit", "governed"]
    return run_engine(workloads, options)


@pytest.fixture(scope="module")
def overlapped(run_engine):
    """As on a GPU, it has overlap and graphs. The larger batches have none."""
    variables = rig.CPU_VARIABLES | {"RIG_OVERLAP": "1", "RIG_GRAPHS": "1"}
    workloads = [*GREEDY, "recapture", *EXACT, "predicted", "has_overlap"]
    return run_engine(workloads, {"deadline_ms": None}, variables, cuda_graph_bs_decode=[1, 2, 4])


@pytest.fixture(scope="module")
def two_ranks(run_engine):
    """It has the flag alone, and SGLang retracts a request every few steps."""
    return run_engine(["plain", "sampled", "mapped_libraries"], {}, RETRACTING, tp_size=2)


@pytest.fixture(scope="module")
def two_governed_ranks(run_engine):
    return run_engine(["plain", "governed"], {}, RETRACTING, tp_size=2)


@pytest.mark.parametrize(
    ("engine", "ranks"),
    [("drafted", 1), pytest.param("two_governed_ranks", 2, marks=pytest.mark.long)],
)
def test_the_width_falls_to_0_on_noise_and_rises_on_repetition(request, undrafted, engine, ranks):
    phases = request.getfixturevalue(engine)["governed"]
    kinds = [(is_plain, undrafted["noise"][0]), (is_drafted, undrafted["plain"][0])] * 2
    for attempts, (has_adapted, expected) in zip(phases, kinds, strict=True):
        assert has_adapted(attempts[-1])
        for answer in attempts:
            assert answer["tokens"] == expected["tokens"]
            assert answer["widths"] == answer["widths"][:1] * ranks


@pytest.mark.parametrize("engine", ["drafted", "overlapped", "two_ranks"])
def test_every_rank_runs_the_dictated_widths_and_rests(request, engine):
    for widths in request.getfixturevalue(engine)["widths"]["plain"]:
        assert widths[:10] == [7, 0, 32, 1, 0, 0, 3, 15, 0, 7]


def test_each_width_has_its_graphs_and_gets_new_ones_in_a_recapture(overlapped):
    for nodes in (1, 2, 4, 8, 16, 33):
        assert overlapped["log"].count(f"captured {nodes} nodes for [1, 2, 4]") == 2
    assert "per request: {1: 4, 2: 4, 4: 4, 8: 4, 16: 4, 33: 4}" in overlapped["log"]


@pytest.mark.parametrize("workload", GREEDY)
def test_greedy_output_equals_plain_decoding(undrafted, drafted, workload):
    assert tokens_of(drafted[workload]) == tokens_of(undrafted[workload])
    assert drafted[workload][0]["steps"] < len(drafted[workload][0]["tokens"]) - 1


@pytest.mark.parametrize("engine", ["drafted", "overlapped"])
def test_a_seed_gives_plain_decodings_tokens_logprobs_and_hidden_states(request, undrafted, engine):
    answers = request.getfixturevalue(engine)["sampled"]
    assert tokens_of(answers) == tokens_of(undrafted["sampled"])
    assert len(set(map(tuple, tokens_of(answers)))) == len(SAMPLINGS)
    for answer, expected in zip(answers, undrafted["sampled"], strict=True):
        for output in ("logprobs", "top logprobs", "hidden states"):
            assert answer[output] == pytest.approx(expected[output], abs=2e-3)
    for first, second in zip(answers, answers[len(SAMPLINGS) :], strict=False):
        assert second["steps"] < first["steps"]


@pytest.mark.parametrize("engine", ["drafted", "overlapped"])
def test_a_request_runs_to_the_last_learned_position(request, undrafted, engine):
    with_drafts, padded = answers = request.getfixturevalue(engine)["at_the_contexts_end"]
    assert tokens_of(answers) == tokens_of(undrafted["at_the_contexts_end"])
    assert with_drafts["steps"] < padded["steps"] == 15


def test_as_many_requests_may_run_as_without_speculation(undrafted, drafted):
    assert drafted["request_limit"] == undrafted["request_limit"] > 48


def test_a_salt_shares_with_the_same_salt_in_vllm_and_with_no_other(drafted, daemon):
    same_salt, other_salt = drafted["salted"]
    assert same_salt["steps"] < FEW < MANY < other_salt["steps"]
    names = [size.namespace for size in list_sizes(daemon.name)]
    assert sum(name.startswith("team@") for name in names) == 3
    assert "secret" not in f"{names} {read_status(daemon.name)}"
    assert not any(salt in drafted["log"] for salt in SALTS)


def test_a_response_of_vllms_is_drafted_in_sglang(undrafted, drafted, vllms_answer):
    assert tokens_of(drafted["novel"]) == tokens_of(undrafted["novel"]) == [vllms_answer]
    assert drafted["novel"][0]["steps"] < FEW < MANY < drafted["shared"]["first"]["steps"]


def test_each_request_has_its_own_options_and_the_corpus_outlives_a_weight_update(drafted):
    shared = drafted["shared"]
    assert tokens_of(shared.values()) == tokens_of(drafted["novel"]) * len(shared)
    for helped in ("after a weight update", "predicted"):
        assert shared[helped]["steps"] < FEW
    for alone in ("another tenant", "misspelt"):
        assert shared[alone]["steps"] == shared["first"]["steps"]
    assert shared["undrafted"]["steps"] == TOKENS - 1
    assert "'ngramd_namspace' is neither" in drafted["log"]


def test_the_corpus_gains_each_response_up_to_its_end(drafted, daemon):
    sizes = {size.namespace.partition("@")[0]: size[1:] for size in list_sizes(daemon.name)}
    assert sizes["team/ends"] == (2, sum(map(len, tokens_of(drafted["stopped"][:2]))))
    # SGLang tells no drafter of an end at a prefill, and may free the request before the next step.
    assert sizes.get("team/prefill") in (None, (1, 1))
    assert sizes["team/ada"] == (3, 3 * TOKENS)


def test_with_the_flag_alone_two_ranks_agree_through_retractions(two_ranks, undrafted):
    ran = two_ranks
    assert tokens_of(ran["plain"]) == tokens_of(undrafted["plain"])
    assert tokens_of(ran["sampled"]) == tokens_of(undrafted["sampled"])
    assert any(answer["retractions"] for answer in ran["plain"])
    assert ran["plain"][0]["steps"] < TOKENS - 1
    assert ran["mapped_libraries"] == [[False, False], [False, True]]
    name = re.search("started a private daemon '(.*)'", ran["log"])[1]
    wait_until(lambda: not segments(name))


def test_under_overlap_it_reads_the_tokens_that_no_request_has_yet(overlapped, undrafted, drafted):
    assert overlapped["has_overlap"]
    for workload in GREEDY:
        assert tokens_of(overlapped[workload]) == tokens_of(undrafted[workload])
    assert overlapped["predicted"] == [drafted["shared"][name] for name in ("first", "predicted")]


def refusal(variables, *before):
    command = [
        *before,
        f"--model-path={rig.MODEL}",
        "--device=cpu",
        "--speculative-algorithm=ngramd",
    ]
    ran = rig.run_python(*command, variables=rig.CPU_VARIABLES | variables, check=False)
    assert ran.returncode != 0
    assert "Load weight begin" not in ran.stderr
    return ran.stderr


@pytest.mark.long  # `test_settings.py` has the same refusal, without a server.
def test_a_bad_option_stops_the_start():
    said = refusal({OPTIONS_VARIABLE: '{"wrokers": 1}'}, "-m", "sglang.launch_server")
    assert "Did you mean 'workers'?" in said


def test_an_unsupported_version_stops_the_start():
    program = "import runpy, sglang.version as v; v.__version__ = '1.7.0'; "
    said = refusal({}, "-c", program + "runpy.run_module('sglang.launch_server', None, '__main__')")
    assert "ValueError: this ngramd works with SGLang 1.0, and 1.7.0 is installed" in said


@pytest.mark.long
def test_an_unsupported_version_stops_a_hybrid_too():
    program = "import runpy, sglang.version as v; v.__version__ = '1.7.0'; "
    program += "runpy.run_module('sglang.launch_server', None, '__main__')"
    said = refusal({OPTIONS_VARIABLE: '{"hybrid": true}'}, "-c", program)
    assert "cannot draft beside a head: this ngramd works with SGLang 1.0" in said


def test_sglang_serve_takes_a_requests_options_and_its_gateways_header_over_http():
    # With no governor, this engine has one width.
    options = '{"deadline_ms": null, "min_confidence": 0, "namespace_header": "X-Tenant"}'
    found = rig.run_module("server", variables={OPTIONS_VARIABLE: options})
    assert found["widths"] == [11]
    for same_key, other_key in found["steps by key"]:
        assert same_key < FEW < MANY < other_key == found["steps with no key"]
    assert found["steps"]["ada"] < FEW < MANY < found["steps"]["bob"]
    assert max(found["steps in batches"]) < FEW
    assert found["steps with no header"] == found["steps after opting out"] == found["steps"]["bob"]
    assert found["algorithm"] == "NGRAM"
    assert "see `ngramd corpus --help`" in found["external corpus"]
