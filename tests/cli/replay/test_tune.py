"""`ngramd tune`."""

import dataclasses
import json
import logging
import random
import re
import shlex

import numpy as np
import pytest

from ngramd.cli.commands.replaying import fresh_namespace
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.spool import spooled
from ngramd.cli.logs.traces import read_trace
from ngramd.cli.replay.engine import replay
from ngramd.cli.replay.settings import ReplaySettings
from ngramd.cli.tune.advice import Advice, Estimate
from ngramd.cli.tune.costs import Costs
from ngramd.cli.tune.drafters import SGLANG, drafters_for
from ngramd.cli.tune.engines import GovernedEngine
from ngramd.cli.tune.survey import run_survey
from ngramd.cli.tune.trials import Trials
from ngramd.integration.vllm.generations import Generation
from ngramd.integration.vllm.options import parse_options
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.limits import PADDING
from tests.support.logs import as_jsonl, filled_forms
from tests.support.processes import ROOT, ngramd
from tests.support.suffix_traffic import forked_text

DEMO_TRACE = ROOT / "cli" / "demo_trace.jsonl"


def write_log(path, responses):
    path.write_text(as_jsonl({"prompt": [0], "response": response} for response in responses))
    return path


def noise(seed):
    return random.Random(seed).sample(range(1, 1 << 30), 100)


def tune(*arguments):
    return json.loads(ngramd("tune", *arguments, "--json").stdout)


TREE, *CHAINS = drafters_for([Generation.V1], True)


@pytest.mark.parametrize("drafter", [TREE, *CHAINS[-3:]], ids=lambda drafter: drafter.label)
def test_one_pass_gives_the_figures_of_a_replay_at_each_setting(daemon, client, drafter):
    def in_namespace(namespace, **changes):
        changes |= {"namespace": namespace} if drafter.has_corpus else {}
        return dataclasses.replace(drafter.options, **changes)

    with spooled([*read_trace(DEMO_TRACE)] * 2) as requests:
        with fresh_namespace(daemon.name) as namespace:
            surveyed = drafter._replace(options=in_namespace(namespace))
            survey = run_survey(client, requests, surveyed, 6, 1, lambda _: None)
        for point in (point for point in survey.points() if point.k in (1, 3, 6)):
            with fresh_namespace(daemon.name) as namespace:
                options = in_namespace(namespace, min_confidence=point.min_confidence)
                settings = ReplaySettings(options, point.k, 1)
                figures = replay(client, requests, settings, lambda _: None).figures()
            replayed = figures["tokens_per_step"], figures["drafted_per_step"]
            # `suffix` remembers where its last draft came from, and a survey drafts more often.
            assert point[-2:] == pytest.approx(replayed, rel=0 if drafter.is_vllms else 0.03), point


def test_the_estimate_follows_the_stated_model_and_the_best_is_advised():
    result = tune(DEMO_TRACE, "--verify-cost", 0.1)
    older, newer = result["advice"]
    assert (result["requests"], older["vllm"], newer["vllm"]) == (
        12,
        "0.22 to 0.33",
        "0.34 and later",
    )
    for advice in (older, newer):
        margin = 1.01 if advice is older else 1.01 * 1.03  # For sharing, and for the wait.
        for row in advice["drafters"]:
            expected = row["tokens_per_step"] / (1 + 0.1 * row["verified_per_step"])
            assert row["estimated_speedup"] == pytest.approx(expected)
            assert row["estimated_speedup"] <= advice["best"]["estimated_speedup"] * margin
            assert row["estimated_tokens_per_second"] == pytest.approx(expected * 1000 / 20)
    assert all(row["verified_per_step"] < row["k"] for row in older["drafters"])
    *theirs, alone, sharing = newer["drafters"]
    assert all(row["verified_per_step"] == row["k"] for row in theirs)
    for ours in alone, sharing, *older["drafters"][-2:]:
        assert ours["verified_per_step"] < 4 < ours["k"] == 32
    (costlier,) = tune(DEMO_TRACE, "--verify-cost", 0.4, "--vllm", "0.35.1")["advice"]
    assert costlier["drafters"][-3]["k"] < theirs[-1]["k"]
    assert costlier["drafters"][-1]["verified_per_step"] < sharing["verified_per_step"]


@pytest.mark.parametrize(
    ("version", "generation"), [("0.32", Generation.V1), ("0.35", Generation.V2)]
)
def test_five_lines_end_with_flags_that_share_a_corpus_if_that_helps(tmp_path, version, generation):
    result = ngramd("tune", write_log(tmp_path / "log", filled_forms(20)), "--vllm", version)
    verdict, basis, caution, heads, last_line = result.stdout.splitlines()
    assert re.match(r"On vLLM .+, use ngramd suffix with a corpus: about \d\.\d\dx", verdict)
    assert "assumed costs" in basis
    assert caution.startswith("All users of these flags share responses")
    assert "usually beats ngramd alone on chat" in heads
    flags = shlex.split(last_line)
    assert flags[0] == "--speculative-config"
    config, last = json.loads(flags[1]), json.loads(flags[-1])
    options = last["ngramd" if generation is Generation.V1 else "speculator_options"]
    assert options == {"drafter": "suffix", "namespace": options["namespace"]}  # And so governed.
    assert config["num_speculative_tokens"] == 32
    parse_options(options, config["num_speculative_tokens"], generation)


def test_a_user_with_a_head_gets_the_hybrids_flags(tmp_path):
    head = {"method": "eagle3", "model": "a/head", "num_speculative_tokens": 3}
    arguments = write_log(tmp_path / "log", filled_forms(20)), "--head", json.dumps(head)
    _, config, flag, extras = shlex.split(tune(*arguments, "--vllm", "0.36")["hybrid_flags"])
    assert (json.loads(config), flag) == (head, "--additional-config")
    assert json.loads(extras)["ngramd"]["hybrid"] is True
    assert "V2 model runner" in ngramd("tune", *arguments, "--vllm", "0.32", check=False).stderr


def test_it_shows_what_a_tree_would_gain_and_tunes_trees_for_sglang(tmp_path):
    rng = random.Random(0)
    log = write_log(tmp_path / "log", [forked_text(rng, 1000)] * 2 + [forked_text(rng, 1000)])
    for_vllm, for_sglang = tune(log, "--vllm", "0.32", "--no-corpus"), tune(log, "--tree")
    assert [row["k"] for row in for_vllm["trees"]] == [4, 8, 12, 16, 32]
    assert "tree" not in json.dumps(for_vllm["advice"])
    flags = "--tree", "-k", 12, "--min-confidence", 0, "--no-corpus", "--workers", 1, "--json"
    replayed = json.loads(ngramd("replay", log, *flags).stdout)["tokens_per_step"]
    _, chain, tree = for_vllm["trees"][2].values()
    assert tree == pytest.approx(replayed, rel=0.03)
    assert tree > 1.05 * chain
    (advice,) = for_sglang["advice"]
    best = advice["best"]
    assert (advice["sglang"], best["drafter"]) == ("1.0", "ngramd tree with a corpus")
    assert best["verified_per_step"] < best["k"] == 32
    page = tmp_path / "report.html"
    flags = "--tree", "--verbose", "--report", page
    again = ngramd("tune", log, *flags, env={"NGRAMD_NAMESPACE": "live"})
    assert "Tokens per step with a tree" in again.stdout
    assert "Each drafter at its best on SGLang" in again.stdout
    export, flags = again.stdout.splitlines()[-2:]
    (namespace,) = re.findall("""^export NGRAMD_SGLANG_OPTIONS='{"namespace": "(.+)"}'$""", export)
    assert for_sglang["namespace"] in best["environment"]["NGRAMD_SGLANG_OPTIONS"]
    assert namespace not in (for_sglang["namespace"], "live")
    assert namespace in page.read_text()
    assert flags == "--speculative-algorithm NGRAMD --speculative-num-draft-tokens 33"
    assert "What a tree would gain" in page.read_text()


def test_vllms_own_suffix_is_advised_where_it_exists_and_drafts_as_well(tmp_path):
    older, newer = tune(write_log(tmp_path / "log", [noise(0)] * 20), "--verify-cost=0")["advice"]
    assert older["best"]["drafter"] == "ngramd suffix with a corpus"
    assert not any(row["drafter"].startswith("vLLM suffix") for row in older["drafters"])
    best = newer["best"]
    assert best["drafter"] == "vLLM suffix with a corpus"
    config = {"method": "suffix", "num_speculative_tokens": best["k"]}
    assert best["engine_arguments"] == {"speculative_config": config}
    (alone,) = (row for row in newer["drafters"] if row["drafter"] == "vLLM suffix")
    assert alone["tokens_per_step"] == 1
    assert alone["engine_arguments"]["speculative_config"]["suffix_decoding_corpus_tokens"] == 0


@pytest.mark.parametrize(("our_gain", "winner"), [(1.02, "vLLM suffix"), (1.04, "ngramd suffix")])
def test_ngramd_must_gain_enough_to_be_worth_its_wait_for_the_gpu(our_gain, winner):
    theirs, ours = drafters_for([Generation.V2], False)[-2:]
    estimates = [
        Estimate(drafter, Generation.V2, Costs(1, 0), 4, rate, 4, 0.25)
        for drafter, rate in ((theirs, 2), (ours, 2 * our_gain))
    ]
    assert Advice(Generation.V2, Costs(1, 0), estimates).best().drafter.label == winner


def test_prefills_and_the_steps_time_give_tokens_per_second_and_the_break_even_holds():
    flags = "--vllm=0.35", "--concurrency=4", "--step-ms=40", "--k-max=4", "--no-corpus"
    result = tune(DEMO_TRACE, *flags, "--prefill-ms=5000")
    *_, theirs, ours = result["advice"][0]["drafters"]
    prefill_ms = 1000 / result["plain_tokens_per_second"] - 40 / 4
    assert 0.5 < prefill_ms < 20
    for row in theirs, ours:
        decode_ms = 40 / 4 * (1 + 0.05 * row["verified_per_step"]) / row["tokens_per_step"]
        assert row["estimated_tokens_per_second"] == pytest.approx(1000 / (decode_ms + prefill_ms))
    assert 1 + theirs["break_even_cost"] * theirs["k"] == pytest.approx(theirs["tokens_per_step"])


@pytest.mark.parametrize("target", [*Generation, SGLANG])
def test_the_governor_keeps_a_costly_load_from_losing(daemon, client, target):
    rng, prompt = random.Random(0), [np.array([0], np.int32)]
    with spooled(RecordedRequest(prompt, forked_text(rng, 400)) for _ in range(32)) as requests:
        surveys = [run_survey(client, requests, CHAINS[-2], 8, 8, lambda _: None)]
        trials = Trials(daemon.name, requests)
        cheap, costly = (trials.advise(surveys, target, Costs(8, c)).best() for c in (0.02, 1))
    assert cheap.verified_per_step > 4 > 1 > costly.verified_per_step
    assert (cheap.pays, costly.pays) == (True, False)
    assert costly.speedup > 0.97


@pytest.mark.parametrize("target", [*Generation, SGLANG])
def test_each_engine_pays_for_the_positions_that_it_would_verify(daemon, target):
    """Two requests copy their prompts. In the last step, the second gets a shorter draft."""
    with EngineClient.start(daemon.name, None, logging.getLogger(), None, True) as client:
        engine = GovernedEngine(client, target, 7, Costs(2, 0.01))
        handles = [engine.open(list(range(1000))) for _ in range(2)]
        steps = [engine.propose(handles, [[n], [n]], 7).tolist() for n in range(40)]
        copying, stopped = engine.propose(handles, [[40], [5000]], 7).tolist()
    assert (steps[0] == [[], []]) == (target is Generation.V2)  # It has no plan yet.
    assert copying == list(range(41, 48))
    assert (len(stopped) == 7) == (PADDING in stopped) == (target is not Generation.V1)


def test_tenants_are_replayed_apart_and_get_no_common_namespace(tmp_path):
    """Each `many` tenant writes one common response once. `loyal` repeats its own."""
    rows = [(f"many {n}", noise(0)) for n in range(12)]
    rows[1::2] = [("loyal\x1b", noise(1))] * 6
    records = [{"prompt": [0], "response": text, "meta": {"user": user}} for user, text in rows]
    (log := tmp_path / "log").write_text(
        as_jsonl([*records, {"prompt": [0], "response": noise(0)}])
    )
    flags = log, "--vllm=0.35", "--k-max=4", "--namespace-field=meta.user"
    result = tune(*flags)
    loyal, *others = result["tenants"]
    assert (loyal["tenant"], loyal["requests"], others[-1]["tenant"]) == ("loyal\x1b", 6, None)
    assert loyal["speedup"] > 2
    assert {one["tokens_per_step"] for one in others} == {1}
    assert others[-2]["base_gain"] > 3 > 1.05 > loyal["base_gain"]
    assert "namespace" not in json.dumps(result["advice"])
    assert "vLLM suffix with a corpus" not in json.dumps(result["advice"])
    found = ngramd("tune", *flags[:-1], "--verbose")  # It finds the users itself.
    assert "The log has 7 users, going by 'meta.user'. They are kept apart" in found.stderr
    printed = found.stdout
    assert (r"'loyal\x1b'" in printed, '"namespace"' in printed) == (True, False)
    (prefix,) = re.findall(r"`ngramd_namespace` on each request, to (\S+)TENANT", printed)
    assert len(prefix) == len(result["tenant_prefix"])
    assert prefix != result["tenant_prefix"]
    asked = ngramd("tune", log, "--vllm=0.32", "--k-max=4", "--namespace=ours", "--json")
    assert "The log has 7 users, going by 'meta.user'. With --namespace, each" in asked.stderr
    assert '"namespace": "ours"' in json.dumps(json.loads(asked.stdout)["advice"][0]["best"])
    replay = "replay", log, "--drafter=suffix", "--workers=1", "--json"
    runs = [ngramd(*replay, *more) for more in ([], flags[-1:])]
    assert ["The log has 7 users" in run.stderr for run in runs] == [True, False]
    pooled, apart = (json.loads(run.stdout) for run in runs)
    assert pooled["tokens_per_step"] > 2 * apart["tokens_per_step"]
    assert "no record has a 'usr'" in ngramd(*replay, "--namespace-field=usr", check=False).stderr


def test_no_corpus_is_advised_where_it_does_not_help(tmp_path):
    log = write_log(tmp_path / "log", [noise(seed) * 5 for seed in range(10)])
    for advice in tune(log)["advice"]:
        assert advice["pays"]
        assert "namespace" not in json.dumps(advice["best"])


def test_it_says_so_when_speculation_will_not_pay(tmp_path):
    printed = ngramd("tune", write_log(tmp_path / "log", [noise(0)] * 20), "--no-corpus").stdout
    assert " ".join(printed.split()).count("speculation won't pay on this traffic") == 2
    assert "--speculative-config" not in printed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--verify-cost nan", "not a number from 0 to 10"),
        ("--verify-cost 5%", "not a number from 0 to 10"),
        ("--tree --vllm 0.35", "vLLM verifies chains only"),
        ("--vllm 0.11", "from 0.22 on"),
        ("--namespace a --no-corpus", "give one"),
        ("--namespace=", "an engine's namespace must be"),
        ("", "there is none to draft"),
    ],
)
def test_what_cannot_be_tuned_gets_a_message(tmp_path, flags, cause):
    result = ngramd("tune", write_log(tmp_path / "log", [[1], [2]]), *flags.split(), check=False)
    assert result.returncode != 0
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
