"""Replay foretells what real vLLM counts, and tune's flags start it."""

import json
import re
import shlex
from types import SimpleNamespace

import pytest

from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.cli.logs.traces import Log, read_trace
from ngramd.cli.replay import engine
from ngramd.cli.replay.settings import ReplaySettings
from ngramd.integration.core.namespaces import scope_of
from ngramd.integration.vllm.flags import NAMESPACE_MIDDLEWARE, engine_arguments
from ngramd.integration.vllm.generations import Generation
from ngramd.shm import DraftOptions
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.discovery import find_daemons
from ngramd.shm.options import EngineOptions
from tests.real_vllm import rig
from tests.real_vllm.engine import COUNTERS, PROMPTS
from tests.real_vllm.gateway import CHAT_TEMPLATE, assert_only_the_header_names_a_namespace
from tests.real_vllm.server import serving
from tests.support.corpus import list_sizes
from tests.support.logs import as_jsonl, filled_forms, message
from tests.support.nginx import nginx
from tests.support.oracle import oracle_draft
from tests.support.processes import ngramd, run, wait_until

pytestmark = pytest.mark.timeout(1800)

K = 4
RESPONSE_LEN = 40
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOKUP = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
NGRAM_FLAGS = ["--prompt-lookup-min=2", "--prompt-lookup-max=4"]


def complete(ask, prompt, tokens):
    """Return the call as a proxy would log it."""
    request = {"model": rig.MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    request |= {"ignore_eos": True, "return_token_ids": True}
    return {"request": request, "response": json.loads(ask("/v1/completions", request))}


def vllms_counts(ask):
    metrics = ask("/metrics")
    names = (COUNTERS[counter] for counter in ("drafts", "drafted", "accepted"))
    return [int(float(re.search(rf"{name}_total\{{.*\}} (\S+)", metrics)[1])) for name in names]


def serving_with(arguments, tmp_path):
    flags = [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in arguments.items()]
    return serving("0.32.0", flags, tmp_path / "server.log")


@pytest.fixture
def replay(tmp_path, daemon):
    def counts(records, *flags):
        (tmp_path / "log").write_text(as_jsonl(records))
        command = ["replay", tmp_path / "log", "--json", "-k", K, "--name", daemon.name, *flags]
        figures = json.loads(ngramd(*command).stdout)
        return [figures[key] for key in ("drafts", "drafted_tokens", "accepted_tokens")]

    return counts


@pytest.mark.long
def test_replay_counts_what_vllms_own_ngram_counts(replay, tmp_path):
    config = {"method": "ngram", "num_speculative_tokens": K, **LOOKUP}
    with serving_with({"speculative_config": config}, tmp_path) as ask:
        calls = [complete(ask, prompt, RESPONSE_LEN) for prompt in PROMPTS]
        drafts, drafted, accepted = vllms_counts(ask)
        longer = [complete(ask, prompt, RESPONSE_LEN + K) for prompt in PROMPTS]
    ours = replay(calls, *NGRAM_FLAGS)
    print("vLLM:", drafts, drafted, accepted, "replay:", ours)
    assert ours[:2] == [drafts, drafted]
    assert 0 < ours[2] <= accepted

    # vLLM also counts what its last step accepted past the response's end, which no log holds.
    def through_the_last_step(call):
        choice = call["response"]["choices"][0]
        prompt, response = choice["prompt_token_ids"], choice["token_ids"]
        done = 1
        while done < RESPONSE_LEN:
            draft = oracle_draft(prompt + response[:done], DraftOptions(**LOOKUP), K)
            while draft != response[done : done + len(draft)]:
                draft.pop()
            done += len(draft) + 1
        return {"prompt": prompt, "response": response[:done]}

    whole_steps = map(through_the_last_step, longer)
    assert replay(list(whole_steps), *NGRAM_FLAGS) == [drafts, drafted, accepted]


@pytest.mark.long
def test_replay_counts_what_vllm_counts_with_the_suffix_drafter_and_a_corpus(
    replay, client, tmp_path
):
    options = {"drafter": "suffix", "namespace": "n", "min_confidence": 0.1, "deadline_ms": None}
    with serving_with(engine_arguments(Generation.V1, K, options), tmp_path) as ask:
        calls = [complete(ask, prompt, RESPONSE_LEN) for prompt in PROMPTS + PROMPTS[4:]]
        drafts, drafted, accepted = vllms_counts(ask)
    ours = replay(calls, "--drafter=suffix", "--min-confidence=0.1")
    print("vLLM:", drafts, drafted, accepted, "replay:", ours)
    for replayed, counted in zip(ours, (drafts, drafted, accepted), strict=True):
        assert 0 <= replayed - counted <= K * len(calls) < counted

    # The adapter drafts nothing from a response's last token on, and a log has no `max_tokens`.
    def open_with_its_end(prompt, _options):
        own = {"drafter": "suffix", "namespace": "told", "end_len": len(prompt) + RESPONSE_LEN}
        return client.open(prompt, EngineOptions(**own))

    told = SimpleNamespace(open=open_with_its_end, propose=client.propose, finish=client.finish)
    settings = ReplaySettings(DraftOptions(), K, 1)
    counts = engine.replay(told, read_trace(tmp_path / "log"), settings, lambda _: None).counts
    found = counts.drafts, counts.drafted_tokens, sum(counts.accepted_by_position)
    assert found == (drafts, drafted, accepted)


@pytest.mark.parametrize("version", ["0.32.0", pytest.param("0.36.0", marks=pytest.mark.long)])
def test_the_last_line_of_tune_starts_vllm_which_moves_to_a_later_daemon_and_heeds_a_gateway(
    version, tmp_path, shm_dir
):
    records = ({"prompt": [0], "response": response} for response in filled_forms(20))
    (tmp_path / "log").write_text(as_jsonl(records))
    tune = [rig.PROGRAMS / "ngramd", "tune", tmp_path / "log"]
    flags = shlex.split(run(*tune, env=rig.environment(version)).stdout.splitlines()[-1])
    namespace = re.search('"namespace": "(.*?)"', flags[-1])[1]
    flags[-1] = flags[-1].replace('"namespace":', '"namespace_header": "X-Tenant", "namespace":')
    flags += ["--middleware", NAMESPACE_MIDDLEWARE, CHAT_TEMPLATE, "--max-num-batched-tokens=128"]
    with serving(version, flags, tmp_path / "server.log", {"X-Tenant": "acme"}) as ask:
        answer = complete(ask, PROMPTS[0], 20)["response"]["choices"][0]["text"]
        assert answer.startswith(" three four, one two three four")
        assert vllms_counts(ask)[2] >= 10
        ngramd("start", "--detach", "--workers=1")
        try:
            wait_until(lambda: find_daemons() == ["default"], timeout_s=120)
            (held,) = list_sizes("default")
            assert held.namespace.partition("@")[0] == f"{namespace}/acme"
            assert complete(ask, PROMPTS[0], 20)["response"]["choices"][0]["text"] == answer
            assert read_status("default").accepted_tokens >= 10
            with nginx(tmp_path, ask.port) as port:
                assert_only_the_header_names_a_namespace(port, ask.port, "default", namespace)
        finally:
            ngramd("stop")


def test_the_chat_template_and_the_namespace_scope_are_those_of_vllms_tokenizer(tmp_path):
    sent = [message("user", "Größe? 🙂"), message("assistant", " a\n"), message("user", "b")]
    program = """
import json, sys
from transformers import AutoTokenizer
from ngramd.integration.core.namespaces import scope_of
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
messages = json.loads(sys.argv[2])
chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
print(json.dumps([chat["input_ids"], scope_of(tokenizer.get_vocab())]))
"""
    command = [rig.PROGRAMS / "python", "-c", program, CHAT_MODEL, json.dumps(sent)]
    theirs = json.loads(run(*command, env=rig.environment("0.32.0")).stdout)
    (tmp_path / "log").write_text(json.dumps({"messages": sent, "response": "c"}))
    log = Log([tmp_path / "log"], Tokenizer(CHAT_MODEL), use_chat_template=True)
    (request,) = log
    assert [request.prompt.tolist(), scope_of(log.tokenizer.vocabulary())] == theirs
