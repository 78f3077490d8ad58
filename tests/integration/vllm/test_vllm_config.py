"""The adapters' options, the plug-in's entry point and `ngramd vllm-config`, with no real vLLM."""

import json
import shlex
import sys

import pytest

from benchmarks.support.stand_in_runner import new_vllm_config
from ngramd.integration.core.options import OPTION_NAMES
from ngramd.integration.vllm.generations import Generation
from ngramd.integration.vllm.options import parse_options, read_v2_options
from tests.support.processes import ngramd, run


@pytest.fixture
def vllm_with(tmp_path):
    """Install a fake vLLM that has only the given hooks, and return its environment."""

    def install(*generations):
        (tmp_path / "vllm").mkdir()
        (tmp_path / "vllm" / "__init__.py").touch()
        for generation in generations:
            hook = tmp_path / "vllm" / generation.value
            hook.parent.mkdir(parents=True)
            hook.write_text("register_speculative_method = print")
        return {"PYTHONPATH": str(tmp_path)}

    return install


def printed_flags(environment, *arguments):
    words = shlex.split(ngramd("vllm-config", *arguments, env=environment).stdout)
    return dict(zip(words[::2], map(json.loads, words[1::2]), strict=True))


def test_flags_for_v2(vllm_with):
    environment = vllm_with(Generation.V2)
    plain = {"method": "ngramd", "num_speculative_tokens": 8}
    governed = plain | {"num_speculative_tokens": 32}
    assert printed_flags(environment) == {"--speculative-config": governed}
    options = {"name": "shared", "namespace": "our team", "min_confidence": 0.2}
    arguments = ["--name", "shared", "--namespace", "our team", "--min-confidence", 0.2]
    assert printed_flags(environment, *arguments) == {
        "--speculative-config": plain | {"speculator_options": options}
    }


def test_flags_for_v1(vllm_with):
    assert printed_flags(vllm_with(Generation.V1), "-k", 3, "--prompt-lookup-max", 9) == {
        "--speculative-config": {
            "method": "custom_class",
            "model": "ngramd.integration.VllmProposer",
            "num_speculative_tokens": 3,
        },
        "--additional-config": {"ngramd": {"prompt_lookup_max": 9}},
    }


@pytest.mark.parametrize(
    ("flag", "k"), [("--min-confidence=auto", 32), ("--min-confidence=0", 8), ("--tie=latest", 8)]
)
def test_k_is_high_by_default_only_with_the_governor(flag, k):
    config = printed_flags({}, "--vllm=0.35", flag)["--speculative-config"]
    assert config["num_speculative_tokens"] == k


@pytest.mark.parametrize(
    ("version", "method"),
    [("0.24.0", "custom_class"), ("v0.33", "custom_class"), ("0.34", "ngramd")],
)
def test_flags_for_a_vllm_that_is_not_the_installed_one(vllm_with, version, method):
    for environment in ({}, vllm_with(Generation.V2)):
        flags = printed_flags(environment, "--vllm", version)
        assert flags["--speculative-config"]["method"] == method


def test_every_option_of_the_adapters_has_a_flag_that_takes_all_its_values():
    def options(*arguments):
        flags = printed_flags({}, "--vllm=0.35", *arguments)
        return flags["--speculative-config"]["speculator_options"]

    nulls = set(OPTION_NAMES) - {"name", "namespace", "base_namespace", "engine_name"}
    nulls -= {"require_daemon", "stream_ordered", "tree", "namespace_header"}
    assert options(*(f"--{one.replace('_', '-')}=null" for one in nulls)) == dict.fromkeys(nulls)
    rest = "--min-confidence=auto", "--require-daemon", "--no-stream-ordered", "--namespace=null"
    assert options(*rest) == {
        "min_confidence": "auto",
        "require_daemon": True,
        "stream_ordered": False,
        "namespace": "null",
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--vllm 0.21", "from 0.22 on"),
        ("--vllm 0.35 --workers auto", "not a valid integer"),
        ("--vllm 0.35 --drafter ngram --min-confidence auto", "not an option of the ngram"),
        ("--vllm 0.35 --drafter ngram --predictions", "takes no --predictions"),
    ],
)
def test_a_bad_flag_is_named(flags, cause):
    assert cause in ngramd("vllm-config", *flags.split(), check=False).stderr


@pytest.mark.parametrize("generation", Generation)
def test_the_governor_is_the_default_and_a_number_turns_it_off(generation):
    def parsed(**given):
        options = parse_options(given, 8, generation)
        return options.is_governed, options.draft.min_confidence

    assert parsed() == parsed(min_confidence="auto") == parsed(min_confidence=None) == (True, 0)
    assert [parsed(min_confidence=0.3), parsed(min_confidence=0)] == [(False, 0.3), (False, 0)]
    assert not parsed(drafter="ngram")[0]


def test_a_vllm_with_no_hook_and_no_vllm_at_all_get_the_fix(vllm_with):
    assert "not installed" in ngramd("vllm-config", check=False).stderr
    assert (
        "Install vLLM 0.22 or later" in ngramd("vllm-config", env=vllm_with(), check=False).stderr
    )


@pytest.mark.parametrize("generations", [(), (Generation.V1,), (Generation.V2,)])
def test_the_entry_point_is_light_and_registers_only_where_there_is_a_hook(vllm_with, generations):
    program = """
import importlib.metadata, sys
(entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="ngramd")
entry.load()()
assert not {"numba", "numpy", "torch"} & set(sys.modules)
"""
    printed = run(sys.executable, "-c", program, env=vllm_with(*generations)).stdout
    assert printed.startswith("ngramd ngramd.integration") == (Generation.V2 in generations)


@pytest.mark.parametrize(
    ("given", "lookup"),
    [
        ({"drafter": "ngram"}, (5, 5)),
        ({"prompt_lookup_min": 2}, (2, 2)),
        ({"prompt_lookup_max": 9, "prompt_lookup_min": None}, (9, 9)),
        ({"prompt_lookup_min": 2, "prompt_lookup_max": 9}, (2, 9)),
    ],
)
def test_defaults_are_those_of_each_generations_own_ngram(given, lookup):
    for generation, tie in [(Generation.V1, "earliest"), (Generation.V2, "latest")]:
        draft = parse_options(given, 8, generation).draft
        assert (draft.prompt_lookup_min, draft.prompt_lookup_max, draft.tie) == (*lookup, tie)


@pytest.mark.parametrize(
    ("given", "k", "cause"),
    [
        ({"deadline": 5}, 8, "unknown option 'deadline'. Did you mean 'deadline_ms'"),
        ({"xyz": 5}, 8, "The options are: name, drafter"),
        ("name=x", 8, "expected a JSON object"),
        ({"name": "a/b"}, 8, "not a daemon's name"),
        ({"workers": "2"}, 8, "workers must be an integer"),
        ({"deadline_ms": 0}, 8, "deadline_ms"),
        ({"tie": "first"}, 8, "tie must be one of"),
        ({"prompt_lookup_min": 9, "prompt_lookup_max": 2}, 8, "is above"),
        ({"drafter": "tree"}, 8, "drafter must be one of"),
        ({"namespace": ""}, 8, "namespace must be 1 to 100 bytes"),
        ({"namespace": 7}, 8, "namespace must be a string"),
        ({"namespace": "a/b"}, 8, "namespace cannot hold '/'"),
        ({"min_confidence": "0.3"}, 8, 'must be a number or "auto"'),
        ({"require_daemon": "false"}, 8, "require_daemon must be true or false"),
        ({"stream_ordered": 0}, 8, "stream_ordered must be true or false"),
        ({"min_confidence": 2}, 8, "min_confidence must be from 0 to 1"),
        ({"namespace": "a", "tie": "latest"}, 8, "not an option of the ngram drafter, which tie"),
        ({"drafter": "suffix", "prompt_lookup_max": 3}, 8, "not an option of the suffix drafter"),
        ({}, 257, "num_speculative_tokens"),
        ({}, None, "num_speculative_tokens"),
    ],
)
def test_a_bad_option_is_named(given, k, cause):
    with pytest.raises(ValueError, match=cause):
        parse_options(given, k, Generation.V1)


@pytest.mark.parametrize("generation", Generation)
@pytest.mark.parametrize(
    ("given", "drafter"),
    [
        (None, "suffix"),
        ({"namespace": "team", "prompt_lookup_min": None}, "suffix"),
        ({"prompt_lookup_max": 3}, "ngram"),
        ({"tie": "latest"}, "ngram"),
    ],
)
def test_the_drafter_is_suffix_unless_ngram_options_are_given(generation, given, drafter):
    assert parse_options(given, 8, generation).draft.drafter == drafter


def test_on_v2_the_top_level_bounds_count_but_may_not_conflict():
    config = new_vllm_config({"prompt_lookup_max": 7}, 8, 1, 100).speculative_config
    config.prompt_lookup_min = 2
    draft = read_v2_options(config).draft
    assert (draft.prompt_lookup_min, draft.prompt_lookup_max) == (2, 7)
    config.prompt_lookup_max = 8
    with pytest.raises(ValueError, match="Give it once"):
        read_v2_options(config)


def test_adaptive_verification_is_refused_where_there_are_no_confidences():
    config = new_vllm_config({"drafter": "ngram"}, 8, 1, 100).speculative_config
    config.enable_adaptive_verification = True
    with pytest.raises(ValueError, match="only the suffix drafter"):
        read_v2_options(config)


@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        ("--namespace team", "{'namespace': 'team', 'deadline_ms': None}"),
        ("--prompt_lookup_max 9", "{'prompt_lookup_min': 2, 'prompt_lookup_max': 9, 'deadline"),
        ("--method ngram --min-confidence 0.2", "need --method ngramd"),
        ("--namespace team --prompt-lookup-min 3", "not an option of the ngram drafter"),
    ],
)
def test_the_example_passes_its_options_on_or_says_why_not(vllm_with, tmp_path, flags, outcome):
    environment = vllm_with(Generation.V2)
    engine = "SamplingParams = None\ndef LLM(**arguments): raise SystemExit(arguments)"
    (tmp_path / "vllm" / "__init__.py").write_text(engine)
    (tmp_path / "questions").write_text('{"prompt": "Why?"}')
    example = [sys.executable, "examples/spec_decode.py", "--dataset-path", tmp_path / "questions"]
    complaint = run(*example, *flags.split(), env=environment, check=False).stderr
    assert outcome in complaint
    assert "Traceback" not in complaint


@pytest.mark.parametrize("generation", Generation)
def test_a_tree_is_refused(generation):
    with pytest.raises(ValueError, match="vLLM verifies chains only"):
        parse_options({"tree": True}, 8, generation)
    assert not parse_options({"tree": False}, 8, generation).draft.tree
    refused = ngramd("vllm-config", "--vllm", "0.35", "--tree", check=False)
    assert "vLLM verifies chains only" in refused.stderr
