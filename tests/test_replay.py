"""`ngramd replay` and `ngramd demo`."""

import json
import random
import sys

import pytest

from ngramd.shm import DraftOptions
from ngramd.shm.control import read_status
from tests.oracle import knotty_tokens, oracle_draft
from tests.processes import ngramd, run

LOOKUP = ["--prompt-lookup-min", 1, "--prompt-lookup-max", 4]


def write_trace(path, pairs):
    records = [
        {"prompt_token_ids": prompt, "response_token_ids": answer} for prompt, answer in pairs
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def replay(trace, *flags):
    figures = json.loads(ngramd("replay", trace, "--json", *LOOKUP, *flags).stdout)
    latency = figures.pop("step_latency_us")
    assert 0 <= latency["median"] <= latency["p99"]
    return figures


@pytest.fixture(scope="module")
def knotty_pairs():
    rng = random.Random(0)
    texts = [knotty_tokens(rng, rng.randint(2, 160)) for _ in range(150)]
    return [(text[: len(text) * 3 // 4], text[len(text) * 3 // 4 :]) for text in texts]


@pytest.fixture(scope="module")
def knotty_trace(tmp_path_factory, knotty_pairs):
    return write_trace(tmp_path_factory.mktemp("trace") / "knotty.jsonl", knotty_pairs)


def test_figures_of_a_trace_small_enough_to_work_out(tmp_path, daemon):
    # After 1, [2, 3, 4] is drafted: two are right, and the step gains 2, 3, 9. After 9 there is
    # no draft, and the step gains 2. Then [3, 4, 5] is drafted, and the response ends at 3.
    pairs = [([1, 2, 3, 4, 5], [1, 2, 3, 9, 2, 3]), ([1], [1]), ([1], [])]
    trace = write_trace(tmp_path / "small.jsonl", pairs)
    assert replay(trace, "-k", 3, "--name", daemon.name) == {
        "requests": 2,
        "steps": 3,
        "tokens": 5,
        "drafts": 2,
        "drafted_tokens": 6,
        "accepted_tokens": 3,
        "tokens_per_step": 5 / 3,
        "drafted_per_step": 2.0,
        "acceptance_length": 2.5,
        "acceptance_by_position": [1.0, 0.5, 0.0],
    }
    result = ngramd("replay", trace, *LOOKUP, "-k", 3, "--name", daemon.name)
    for line in ("tokens per step: 1.667", "mean acceptance length: 2.50", "at token 1: 0.50"):
        assert line in result.stdout
    assert "replaying 2 requests" in result.stderr


@pytest.mark.parametrize("tie", ["earliest", "latest"])
def test_steps_are_the_oracles(knotty_trace, knotty_pairs, daemon, tie):
    options = DraftOptions(prompt_lookup_min=1, prompt_lookup_max=4, tie=tie)
    steps = 0
    for prompt, response in knotty_pairs:
        done = 1
        while done < len(response):
            draft = oracle_draft(prompt + response[:done], options, 8)
            while draft != response[done : done + len(draft)]:
                draft.pop()
            done += len(draft) + 1
            steps += 1
    drafts_before = sum(worker.drafts for worker in read_status(daemon.name).workers)
    assert replay(knotty_trace, "--tie", tie, "--name", daemon.name)["steps"] == steps
    assert sum(worker.drafts for worker in read_status(daemon.name).workers) > drafts_before + steps


@pytest.mark.parametrize(
    "flags",
    [
        "--workers 1 --concurrency 7",
        "--workers 8 --concurrency 150",
        "--workers 2 --tp 2",
        "--workers 2 --tp 3 --concurrency 100",
    ],
)
def test_figures_depend_on_neither_ranks_nor_concurrency_nor_workers(knotty_trace, daemon, flags):
    assert replay(knotty_trace, *flags.split()) == replay(knotty_trace, "--name", daemon.name)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--prompt-lookup-min 9 --prompt-lookup-max 3", "is above"),
        ("--name a --workers 2", "give one"),
        ("--name no/such", "not a daemon's name"),
        ("--name test-absent", "no daemon named 'test-absent'"),
        ("--name test-absent --tp 2", "no daemon named 'test-absent'"),
        ("-k 0", "-k"),
    ],
)
def test_bad_flags_get_a_message_and_no_traceback(knotty_trace, flags, cause):
    result = ngramd("replay", knotty_trace, *flags.split(), check=False)
    assert result.returncode != 0
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_an_error_cannot_steer_the_terminal(tmp_path):
    trace = tmp_path / "a\x1b]0;title\x07.jsonl"
    trace.write_text("nonsense\n")
    assert "a\\x1b]0;title\\x07.jsonl:1" in ngramd("replay", trace, check=False).stderr


def run_without_extras(*arguments, **options):
    program = """
import sys
sys.modules.update(torch=None, tokenizers=None)
from ngramd.cli.main import main
main()
"""
    return run(sys.executable, "-c", program, *arguments, **options)


def test_the_demo_needs_neither_torch_nor_a_tokenizer():
    printed = run_without_extras("demo").stdout
    assert "requests: 12\n" in printed
    assert float(printed.split("tokens per step: ")[1].split()[0]) > 1


def test_a_missing_extra_is_named(tmp_path, knotty_trace):
    text = tmp_path / "text.jsonl"
    text.write_text('{"prompt": "a", "response": "b"}')
    assert "pip install tokenizers" in run_without_extras("replay", text, check=False).stderr
    result = run_without_extras("replay", knotty_trace, "--tp", 2, check=False)
    assert "pip install torch" in result.stderr
