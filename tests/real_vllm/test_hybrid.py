"""ngramd drafts beside a draft head in real vLLM."""

import contextlib
import functools
import itertools
import json

import pytest

from tests.real_vllm import rig
from tests.real_vllm.conftest import LONG, assert_right_distribution
from tests.support.processes import mortal_daemon, run

HEAD_LEN = 2
pytestmark = [
    pytest.mark.timeout(3600),
    pytest.mark.parametrize("version", ["0.36.0"], scope="module"),
]
EVERY_SET_UP = pytest.mark.parametrize(
    ("head", "tp"),
    [
        ("eagle", 1),
        pytest.param("eagle", 2, marks=LONG),
        pytest.param("draft_model", 1, marks=LONG),
        pytest.param("draft_model", 2, marks=LONG),
    ],
)


@pytest.fixture(scope="module")
def serve(version, tmp_path_factory):
    @functools.cache
    def serve_once(head, tp=1, is_hybrid=True, samples=False):
        folder = tmp_path_factory.mktemp("hybrid")
        with contextlib.ExitStack() as resources:
            daemon = is_hybrid and resources.enter_context(mortal_daemon())
            job = {"head": head, "tp": tp, "daemon": daemon, "samples": samples}
            if tp > 1:
                resources.enter_context(rig.sweeping_vllms_segments())
            command = [rig.PROGRAMS / "python", "-m", "tests.real_vllm.hybrid"]
            job = json.dumps(job | {"folder": str(folder)})
            run(*command, job, env=rig.environment(version, tp), timeout_s=1500)
        return json.loads((folder / "results.json").read_text())

    return serve_once


def lengths(result):
    return set(itertools.chain(*result["steps"]))


@EVERY_SET_UP
def test_greedy_output_is_that_of_plain_decoding_through_preemption_and_a_kill(serve, head, tp):
    results = serve(head, tp)
    for name in ("novel", "repeated", "limited", "crowded", "killed", "last"):
        assert results[name]["outputs"] == results[name]["plain"], name
    assert results["crowded"]["counts"]["preemptions"] > 0


@EVERY_SET_UP
def test_a_repeated_request_takes_fewer_steps_and_verifies_past_the_head(serve, head, tp):
    results = serve(head, tp)
    assert len(results["repeated"]["steps"]) < 0.7 * len(results["novel"]["steps"])
    assert min(lengths(results["repeated"])) >= HEAD_LEN < max(lengths(results["repeated"]))


@EVERY_SET_UP
def test_with_no_daemon_or_a_limit_of_0_only_the_heads_tokens_are_verified(serve, head, tp):
    results = serve(head, tp)
    for name in ("last", "limited"):
        assert lengths(results[name]) == {HEAD_LEN}, (name, results[name]["steps"])
    assert results["last"]["counts"] == results["limited"]["counts"]


@EVERY_SET_UP
def test_the_accepted_tokens_are_split_between_the_head_and_ngramd(serve, head, tp):
    results = serve(head, tp)
    by_vllm = sum(results[name]["counts"]["accepted"] for name in ("novel", "repeated"))
    usage = results["usage"]
    assert usage["accepted_tokens"] >= by_vllm > usage["head_accepted_tokens"]
    assert head == "eagle" or usage["head_accepted_tokens"] > 0


@LONG
def test_it_beats_an_engine_with_the_head_alone_and_equals_it_with_no_daemon(serve):
    ours, alone = serve("draft_model", 1), serve("draft_model", is_hybrid=False)
    assert len(ours["repeated"]["steps"]) < len(alone["repeated"]["steps"])
    assert ours["last"] == alone["last"]


@LONG
def test_at_temperature_1_responses_have_the_models_own_distribution(serve):
    result = serve("eagle", samples=True)["sampled"]
    assert_right_distribution(result["outputs"], result["ranked"])
    assert (
        result["counts"]["drafted"]
        > 1.2 * result["counts"]["accepted"]
        > len(result["outputs"]) / 4
    )
