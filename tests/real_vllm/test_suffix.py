"""The default drafter in two real engines: `vllm serve`, and then one more on its daemon."""

import collections
import contextlib
import http.client
import itertools
import json
import re
import urllib.error
from types import SimpleNamespace

import pytest

from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.integration.core.namespaces import salted_scope, scope_namespace, scope_of
from tests.real_vllm import rig
from tests.real_vllm.conftest import assert_right_distribution, assert_right_logprobs
from tests.real_vllm.engine import ALICE, BOB, CROWDED_SALTS, NOVEL_PROMPTS, NOVEL_TOKENS, PROMPTS
from tests.real_vllm.server import API_KEY, printed_flags, serving
from tests.support.processes import segments, wait_until

pytestmark = pytest.mark.timeout(3600)

GREEDY = ("crowded", "to_the_limit")
KEPT_APART = (
    "with_bad_values",
    "the_tenants_prompt_as_a_stranger",
    "the_tenants_prompt_in_the_engines_namespace",
)
SHARED = ("in_the_engines_namespace", "in_the_tenants_namespace", "as_alice")
REFUSED = {"prediction must be": {"prediction": "text"}}
REFUSED_BEFORE_0_35 = {
    "min_p and logit_bias": {"min_p": 0.1, "temperature": 1},
    "speculative decoding": {"logit_bias": {"7": 1}},
}
MOST, FEW = NOVEL_TOKENS // 2, NOVEL_TOKENS // 8


def complete(ask, prompt, fields=None, **extra_args):
    """Return the text, and the request's own counts."""
    body = {"model": rig.MODEL, "max_tokens": NOVEL_TOKENS, "temperature": 0}
    body |= {"vllm_xargs": extra_args} | (fields or {})
    if "prediction" in body:
        body["messages"] = [{"role": "user", "content": prompt}]
        answer = json.loads(ask("/v1/chat/completions", body))
        text = answer["choices"][0]["message"]["content"]
    else:
        answer = json.loads(ask("/v1/completions", body | {"prompt": prompt}))
        text = answer["choices"][0]["text"]
    counts = answer["metrics"]["speculative_decoding"]
    return SimpleNamespace(
        text=text, drafted=counts["num_draft_tokens"], accepted=counts["num_accepted_draft_tokens"]
    )


def refusal(ask, fields):
    with pytest.raises(urllib.error.HTTPError) as refused:
        complete(ask, PROMPTS[0], fields)
    assert refused.value.code == 400
    return json.load(refused.value)["error"]["message"]


def status_without_a_key(ask):
    """The body never ends, so only a server that reads none of it can answer."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", ask.port, timeout=60)) as peer:
        headers = {"Content-Type": "application/json", "Content-Length": str(1 << 20)}
        peer.request("POST", "/v1/chat/completions", b'{"prediction": ', headers)
        return peer.getresponse().status


@pytest.fixture(scope="module", params=["0.32.0", "0.36.0"])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def runs(version, run_engine, daemon, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    # The server shares its cores with the daemon, and must not lose drafts for that.
    flags = printed_flags(version, "--namespace=team", "--deadline-ms=5000", "--predictions")
    flags += ["--per-request-spec-decode-metrics=summary", "--max-num-batched-tokens=128"]
    flags += [f"--api-key={API_KEY}", "--enable-log-requests"]
    with serving(version, [*flags, "--chat-template={{ messages[0].content }}"], log) as ask:
        repeated = complete(ask, PROMPTS[0])
        novel = complete(ask, NOVEL_PROMPTS[0])
        tenants = complete(ask, NOVEL_PROMPTS[1], ngramd_namespace="tenant")
        alice = complete(ask, NOVEL_PROMPTS[1], {"cache_salt": ALICE})
        bob = complete(ask, NOVEL_PROMPTS[1], {"cache_salt": BOB}, cache_salt=ALICE)
        unauthorized = status_without_a_key(ask)
        prediction = {"prediction": {"type": "content", "content": novel.text}}
        predicted = complete(ask, NOVEL_PROMPTS[0], prediction, ngramd_namespace="")
        undrafted = complete(ask, PROMPTS[0], {"max_tokens": 5}, ngramd_max_draft_tokens=0)
        refused = REFUSED | ({} if version == "0.36.0" else REFUSED_BEFORE_0_35)
        refusals = {cause: refusal(ask, fields) for cause, fields in refused.items()}
        name = re.search(r"ngramd (?:started|attached).* daemon '(.*)'", log.read_text())[1]
        workloads = (*KEPT_APART, *SHARED, *GREEDY, "samples_with_one_sampling_params")
        workloads += ("warm_up",) if rig.is_v2(version) else ("at_temperature_1",)
        # The server has the governor. Here the counts must not depend on the host's timing.
        options = {"name": name, "namespace": "team", "min_confidence": 0}
        second = run_engine(version, "ngramd", 1, workloads, **options)
    wait_until(lambda: not segments(name))
    return SimpleNamespace(
        repeated=repeated,
        novel=[novel, tenants],
        alice=alice,
        bob=bob,
        unauthorized=unauthorized,
        predicted=predicted,
        undrafted=undrafted,
        refusals=refusals,
        log=log.read_text(),
        second=second,
    )


def test_vllm_serve_accepts_drafts_from_a_requests_own_history(runs):
    assert runs.repeated.text.startswith(" three four, one two three four")
    assert runs.repeated.accepted >= MOST


def test_vllm_serve_drafts_from_openais_prediction(runs):
    assert runs.predicted.text == runs.novel[0].text
    assert runs.novel[0].accepted <= FEW
    assert runs.predicted.accepted >= MOST


def test_a_request_can_turn_its_drafts_off(runs):
    assert runs.repeated.text.startswith(runs.undrafted.text)
    assert runs.undrafted.drafted == 0


def test_vllm_serve_verifies_little_of_a_response_that_gains_nothing(runs):
    """With all 32 positions verified, each step would count as many as this."""
    assert runs.novel[1].drafted < 32


def test_the_fields_that_the_manual_calls_refused_are(runs):
    for cause, message in runs.refusals.items():
        assert cause in message


@pytest.mark.parametrize("version", ["0.32.0"], indirect=True)
def test_at_temperature_1_responses_have_the_models_own_distribution(runs):
    result = runs.second["at_temperature_1"]
    responses, probabilities = result["outputs"]
    assert_right_distribution(responses, probabilities)
    assert result["counts"]["drafted"] > 1.2 * result["counts"]["accepted"] > len(responses) / 4


def test_greedy_output_equals_that_without_speculation(runs, run_engine):
    for workload in GREEDY:
        assert runs.second[workload]["outputs"] == run_engine("0.32.0", None)[workload]["outputs"]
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


def test_bob_is_not_drafted_alices_response_though_he_names_her_salt_in_vllm_xargs(runs):
    """Nor is a request without a salt, which is among those kept apart above."""
    assert runs.bob.text == runs.alice.text
    assert max(runs.alice.accepted, runs.bob.accepted) <= FEW


def test_no_salt_is_in_the_servers_log(runs):
    """vLLM itself logs what Bob put in `vllm_xargs`."""
    assert BOB not in runs.log
    assert runs.log.count(ALICE) == runs.log.count(f"{{'cache_salt': '{ALICE}'}}")


def tokens_gained(runs, workload, stem, salts):
    """By the namespace of each salt, in this workload."""
    names = list(runs.second)
    before, after = (
        {name: tokens for name, _, tokens in runs.second[one]["corpus"]}
        for one in (names[names.index(workload) - 1], workload)
    )
    scope = scope_of(Tokenizer(rig.MODEL).vocabulary())
    namespaces = {salt: stem + salted_scope(scope, salt) for salt in salts}
    return {salt: after.get(name, 0) - before.get(name, 0) for salt, name in namespaces.items()}


def test_preempted_requests_keep_their_salts(runs):
    expected = collections.Counter()
    for salt, response in zip(CROWDED_SALTS, runs.second["crowded"]["outputs"], strict=True):
        expected[salt] += len(response)
    assert tokens_gained(runs, "crowded", "team", CROWDED_SALTS) == expected


def test_each_sample_has_its_prompts_salt_though_all_share_their_sampling_params(runs):
    salts = [ALICE, None, BOB]
    gained = tokens_gained(runs, "samples_with_one_sampling_params", "team/samples", salts)
    assert gained == dict.fromkeys(salts, 2 * 2)


def test_a_request_without_the_api_key_is_refused_before_its_body_is_read(runs):
    assert runs.unauthorized == 401


def test_raw_logprobs_are_those_of_plain_decoding(runs):
    assert_right_logprobs(runs.second["logprobs"])
    assert runs.second["logprobs"]["counts"]["accepted"] >= 12


def test_whole_responses_are_stored_and_neither_prompts_nor_the_warm_up(runs):
    others = ("version", "at_temperature_1", "logprobs", "refusals")
    results = [one for name, one in runs.second.items() if name not in others]
    for before, result in itertools.pairwise(results):
        stored = result["status"]["stored_tokens"] - before["status"]["stored_tokens"]
        assert stored == sum(map(len, result["outputs"]))


def test_the_namespace_has_the_scope_that_corpus_import_gives_it(runs):
    vocabulary = Tokenizer(rig.MODEL).vocabulary()
    assert repr(scope_namespace("team", vocabulary)) in runs.log
