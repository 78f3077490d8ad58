"""`ngramd replay` and `ngramd demo`."""

import gzip
import json
import random
import sys

import pytest

from ngramd.cli.logs.tokenizer import DEFAULT_TOKENIZER, Tokenizer
from ngramd.integration.core.namespaces import scope_namespace
from ngramd.shm import DraftOptions
from ngramd.shm.admin.control import read_status
from tests.support.corpus import list_sizes
from tests.support.logs import FORMATS, SHAPES, as_batch, as_jsonl, write_byte_tokenizer
from tests.support.oracle import knotty_tokens, oracle_draft
from tests.support.processes import NGRAMD, ngramd, run

LOOKUP = ["--prompt-lookup-min", 1, "--prompt-lookup-max", 4]


def write_trace(path, pairs):
    path.write_text(as_jsonl({"prompt_token_ids": p, "response_token_ids": r} for p, r in pairs))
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
        pytest.param("--workers 2 --tp 3 --concurrency 100", marks=pytest.mark.long),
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
        ("--min-confidence nan", "min_confidence"),
        ("--namespace a --name test-absent", "namespace"),
        ("--drafter suffix --namespace a --no-corpus", "give one"),
        ("--drafter suffix --namespace a --workers 1", "needs a running daemon"),
        ("--prompt-field a --messages-field b", "give one"),
        ("--encoding hex", "not a text encoding"),
    ],
)
def test_bad_flags_get_a_message_and_no_traceback(knotty_trace, flags, cause):
    result = ngramd("replay", knotty_trace, *flags.split(), check=False)
    assert result.returncode != 0
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("format_", ["jsonl", "array", "csv", "parquet"])
def test_standard_input_may_be_gzipped_and_of_any_format(knotty_trace, daemon, format_, tmp_path):
    content = FORMATS[format_](list(map(json.loads, knotty_trace.read_text().splitlines())))
    packed = tmp_path / "log.gz"
    packed.write_bytes(gzip.compress(content if format_ == "parquet" else content.encode()))
    pipe = ["sh", "-c", 'log=$1; shift; cat "$log" | "$@"', "sh", packed]
    printed = run(*pipe, *NGRAMD, "replay", "-", "--json", *LOOKUP, "--name", daemon.name).stdout
    assert json.loads(printed)["steps"] == replay(knotty_trace, "--name", daemon.name)["steps"]


def test_a_batch_is_two_files_and_flags_name_other_fields(tmp_path, daemon):
    pairs = [("one two three", "one two four"), ("ab ab", "ab ab ab")]
    inputs, outputs = as_batch(SHAPES["chat call"](*pair) for pair in pairs)
    for name, records in [
        ("in", inputs),
        ("out", outputs),
        ("odd", [{"p": p, "r": r} for p, r in pairs]),
    ]:
        (tmp_path / name).write_text(as_jsonl(records))
    flags = ["--tokenizer", write_byte_tokenizer(tmp_path), "--name", daemon.name]
    figures = replay(tmp_path / "in", tmp_path / "out", *flags)
    assert figures == replay(tmp_path / "odd", "--prompt-field=p", "--response-field=r", *flags)
    assert figures["tokens"] == 18


def test_skip_bad_counts_all_bad_records_and_shows_the_first(tmp_path, knotty_trace, daemon):
    log = tmp_path / "log"
    log.write_text(knotty_trace.read_text() + '{"\\u001b": 1}\n' * 30)
    assert "--skip-bad" in ngramd("replay", log, check=False).stderr
    expected = replay(knotty_trace, "--name", daemon.name) | {"skipped_records": 30}
    assert replay(log, "--skip-bad", "--name", daemon.name) == expected
    notes = ngramd("replay", log, "--skip-bad", "--name", daemon.name).stderr
    assert (notes.count("skipping"), notes.count("skipped 30 bad")) == (10, 1)
    assert "log:151: a record must have" in notes
    assert "\x1b" not in notes


def test_each_run_has_a_fresh_corpus_unless_it_names_one(tmp_path, name, start_daemon):
    start_daemon(2)
    trace = write_trace(tmp_path / "log", [([1], list(range(100)))] * 2)
    flags = ["--drafter=suffix", "--name", name, "--tokenizer", write_byte_tokenizer(tmp_path)]
    alone, fresh = replay(trace, *flags, "--no-corpus"), replay(trace, *flags)
    assert (alone["accepted_tokens"], alone["steps"]) == (0, 198)
    assert 99 < fresh["steps"] < 130
    assert replay(trace, *flags, "--tp", 2) == fresh
    assert list_sizes(name) == []
    assert replay(trace, *flags, "--namespace=kept") == fresh
    assert replay(trace, *flags, "--namespace=kept")["steps"] < 50
    (kept,) = list_sizes(name)
    assert kept.namespace == scope_namespace("kept", Tokenizer(str(tmp_path)).vocabulary())
    ngramd("corpus", "import", trace, "--name", name, "--namespace=ids")
    assert replay(trace, "--drafter=suffix", "--name", name, "--namespace=ids")["steps"] < 50


def test_a_namespace_warns_of_the_default_tokenizer(tmp_path, name, start_daemon):
    start_daemon(1)
    (folder := tmp_path / DEFAULT_TOKENIZER).mkdir(parents=True)  # It stands in for the hub's.
    write_byte_tokenizer(folder)
    (tmp_path / "log").write_text(as_jsonl([{"prompt": "Say hello.", "response": "Hello."}]))
    notes = ngramd("replay", "log", "--name", name, "--namespace=team", cwd=tmp_path).stderr
    assert (
        f"Warning: the log's text is encoded with the default tokenizer, {DEFAULT_TOKENIZER}"
        in notes
    )


def test_only_a_flag_sends_a_replay_to_a_running_daemon(tmp_path, shm_dir):
    trace = write_trace(tmp_path / "log", [([1], list(range(100)))] * 2)
    service = {"NGRAMD_NAME": "default", "NGRAMD_NAMESPACE": "live", "NGRAMD_WORKERS": "1"}
    ngramd("start", "--detach", env=service)
    try:
        for variables in ({}, service):
            ngramd("replay", trace, "--drafter=suffix", env=variables)
        status = read_status("default")
        assert (status.stored_tokens, "replay" in status.by_engine) == (0, False)
        ngramd(
            "replay", trace, "--drafter=suffix", "--namespace=asked", env={"NGRAMD_WORKERS": "1"}
        )
        assert list_sizes("default") == [("asked", 2, 200)]
    finally:
        ngramd("stop")


def test_min_confidence_shortens_drafts(knotty_trace, daemon):
    flags = ["--drafter=suffix", "--name", daemon.name, "--min-confidence"]
    bold, careful = (replay(knotty_trace, *flags, minimum) for minimum in (0, 0.5))
    assert careful["drafted_per_step"] < bold["drafted_per_step"]


def test_an_error_cannot_steer_the_terminal(tmp_path):
    trace = tmp_path / "a\x1b]0;title\x07.jsonl"
    trace.write_text("nonsense\n")
    assert "a\\x1b]0;title\\x07.jsonl:1" in ngramd("replay", trace, check=False).stderr


def run_without_extras(*arguments, **options):
    program = """
import sys
sys.modules.update(torch=None, tokenizers=None, pyarrow=None, jinja2=None)
from ngramd.cli.main import main
main()
"""
    return run(sys.executable, "-c", program, *arguments, **options)


def test_the_demo_needs_neither_torch_nor_a_tokenizer():
    printed = run_without_extras("demo").stdout
    rates = [float(line.split()[-1]) for line in printed.splitlines() if "'s " in line]
    assert len(rates) == 4
    assert 1 < max(rates[:2]) < min(rates[2:])  # vLLM's rule, and then ours.


def test_a_missing_extra_is_named(tmp_path, knotty_trace):
    text = tmp_path / "text.jsonl"
    text.write_text('{"prompt": "a", "response": "b"}')
    assert "ngramd[tokenizer]" in run_without_extras("replay", text, check=False).stderr
    result = run_without_extras("replay", knotty_trace, "--tp", 2, check=False)
    assert "ngramd[torch]" in result.stderr
    text.write_bytes(FORMATS["parquet"]([{"prompt": [1], "response": [2]}]))
    assert "ngramd[parquet]" in run_without_extras("replay", text, check=False).stderr


def test_other_commands_do_not_wait_for_what_reads_logs():
    program = """
import sys
from ngramd.cli.main import main
assert all(main.get_command(None, name) for name in ("start", "stop", "corpus", "vllm-config"))
print(*sys.modules)
"""
    loaded = set(run(sys.executable, "-c", program).stdout.split())
    assert not loaded & {"numba", "sqlite3", "tokenizers", "ngramd.cli.logs.traces"}
