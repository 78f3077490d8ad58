"""The default drafter in two real engines: `vllm serve`, and then one more on its daemon."""

import itertools
import json
import re
from types import SimpleNamespace

import pytest

from ngramd.integration.namespaces import scope_namespace
from ngramd.integration.replay.tokenizer import Tokenizer
from tests.real_vllm import rig
from tests.real_vllm.conftest import K
from tests.real_vllm.engine import NOVEL_PROMPTS, NOVEL_TOKENS, PROMPTS
from tests.real_vllm.server import printed_flags, serving
from tests.support.processes import segments, wait_until

pytestmark = pytest.mark.timeout(3600)

GREEDY = ("crowded", "to_the_limit")
KEPT_APART = (
    "with_bad_values",
    "the_tenants_prompt_as_a_stranger",
    "the_tenants_prompt_in_the_engines_namespace",
)
SHARED = ("in_the_engines_namespace", "in_the_tenants_namespace")
MOST, FEW = NOVEL_TOKENS // 2, NOVEL_TOKENS // 8


def complete(ask, prompt, **extra_args):
    """Return the text, and how many of its tokens came from drafts."""

    def count_accepted():
        return float(re.search(r"num_accepted_tokens_total\{.*\} (\S+)", ask("/metrics"))[1])

    body = {"model": rig.MODEL, "prompt": prompt, "max_tokens": NOVEL_TOKENS, "temperature": 0}
    before = count_accepted()
    (choice,) = json.loads(ask("/v1/completions", body | {"vllm_xargs": extra_args}))["choices"]
    return SimpleNamespace(text=choice["text"], accepted=count_accepted() - before)


@pytest.fixture(scope="module", params=["0.32.0", "0.35.0"])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def runs(version, run_engine, daemon, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    # The server shares its cores with the daemon, and must not lose drafts for that.
    flags = printed_flags(version, "--namespace=team", "--deadline-ms=5000")
    with serving(version, [*flags, "--max-num-batched-tokens=128"], log) as ask:
        repeated = complete(ask, PROMPTS[0])
        novel = complete(ask, NOVEL_PROMPTS[0])
        tenants = complete(ask, NOVEL_PROMPTS[1], ngramd_namespace="tenant")
        predicted = complete(
            ask, NOVEL_PROMPTS[0], ngramd_namespace="", ngramd_prediction=novel.text
        )
        name = re.search(r"ngramd (?:started|attached).* daemon '(.*)'", log.read_text())[1]
        workloads = KEPT_APART + SHARED + GREEDY + (("warm_up",) if rig.is_v2(version) else ())
        second = run_engine(version, "ngramd", 1, workloads, name=name, namespace="team")
    wait_until(lambda: not segments(name))
    return SimpleNamespace(
        repeated=repeated,
        novel=[novel, tenants],
        predicted=predicted,
        log=log.read_text(),
        second=second,
    )


def test_vllm_serve_accepts_drafts_from_a_requests_own_history(runs):
    assert runs.repeated.text.startswith(" three four, one two three four")
    assert runs.repeated.accepted >= MOST


def test_vllm_serve_drafts_from_a_prediction(runs):
    assert runs.predicted.text == runs.novel[0].text
    assert runs.novel[0].accepted <= FEW
    assert runs.predicted.accepted >= MOST


def test_greedy_output_equals_that_without_speculation(runs, run_engine, version):
    for workload in GREEDY:
        assert runs.second[workload]["outputs"] == run_engine(version, None)[workload]["outputs"]
        assert runs.second[workload]["counts"]["accepted"] > 0
    assert runs.second["crowded"]["counts"]["preemptions"] > 0


@pytest.mark.parametrize("workload", SHARED)
def test_a_response_of_one_engine_is_drafted_in_a_second(runs, workload):
    assert max(answer.accepted for answer in runs.novel) <= FEW
    assert runs.second[workload]["counts"]["accepted"] >= MOST


@pytest.mark.parametrize("workload", KEPT_APART)
def test_but_not_across_namespaces(runs, workload):
    assert runs.second[workload]["outputs"] in [runs.second[same]["outputs"] for same in SHARED]
    assert runs.second[workload]["counts"]["accepted"] <= FEW


def test_whole_responses_are_stored_and_neither_prompts_nor_the_warm_up(runs):
    """The last step of a request can accept tokens past its end."""
    results = [result for workload, result in runs.second.items() if workload != "version"]
    for before, result in itertools.pairwise(results):
        stored = result["status"]["stored_tokens"] - before["status"]["stored_tokens"]
        outputs = result["outputs"]
        assert 0 <= stored - sum(map(len, outputs)) <= K * len(outputs)


def test_the_namespace_has_the_scope_that_corpus_import_gives_it(runs):
    vocabulary = Tokenizer(rig.MODEL).vocabulary()
    assert repr(scope_namespace("team", vocabulary)) in runs.log
