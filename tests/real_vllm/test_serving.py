"""What a user types: `vllm serve` with the printed flags, and the example."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import urllib.request

import pytest

from tests.processes import ROOT, free_port, run, segments, wait_until
from tests.real_vllm import rig
from tests.real_vllm.engine import PROMPTS

pytestmark = pytest.mark.timeout(1800)

SMALL = ["--dtype=float32", "--enforce-eager", "--max-model-len=128"]
SERVE = [rig.PROGRAMS / "python", "-m", "vllm.entrypoints.cli.main", "serve"]
generations = pytest.mark.parametrize("version", ["0.32.0", "0.35.0"])


def printed_flags(version, *arguments):
    command = [rig.PROGRAMS / "ngramd", "vllm-config", *arguments]
    return shlex.split(run(*command, env=rig.environment(version)).stdout)


def loopback_flags():
    return ["--host", "127.0.0.1", "--port", str(free_port())]


@contextlib.contextmanager
def serving(version, flags, log_path):
    """Yield a function that asks the server, once it is up."""
    address = loopback_flags()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        data = body and json.dumps(body).encode()
        url = f"http://127.0.0.1:{address[-1]}{path}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        with opener.open(request, timeout=600) as response:
            return response.read().decode()

    def is_up():
        assert server.poll() is None, log_path.read_text()
        with contextlib.suppress(OSError):
            return ask("/health") == ""

    command = [*SERVE, rig.MODEL, *address, *SMALL, "--max-num-seqs=2", *flags]
    environment = os.environ | rig.environment(version)
    with log_path.open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    try:
        wait_until(is_up, timeout_s=900)
        yield ask
    finally:
        server.terminate()
        server.wait()


@generations
def test_vllm_serve_accepts_ngramds_drafts(version, tmp_path):
    before = segments()
    log = tmp_path / "log"
    flags = [*printed_flags(version), "--max-num-batched-tokens=128"]
    with serving(version, flags, log) as ask:
        body = {"model": rig.MODEL, "prompt": PROMPTS[0], "max_tokens": 20, "temperature": 0}
        answer = json.loads(ask("/v1/completions", body))["choices"][0]["text"]
        assert answer.startswith(" three four, one two three four")
        accepted = re.search(r"spec_decode_num_accepted_tokens_total\{.*\} (\S+)", ask("/metrics"))
        assert float(accepted[1]) >= 10
        name = re.search(r"ngramd (?:started|attached).* daemon '(.*)'", log.read_text())[1]
        status = json.loads(run(rig.PROGRAMS / "ngramd", "status", "--name", name, "--json").stdout)
        assert sum(worker["drafts"] for worker in status["workers"]) > 0
    wait_until(lambda: segments() <= before)


def refusal(version, model, flags):
    command = [*SERVE, model, *loopback_flags(), *SMALL, *flags]
    result = run(*command, env=rig.environment(version), check=False, timeout_s=900)
    assert result.returncode != 0
    return result.stdout + result.stderr


@generations
def test_an_unknown_option_stops_the_start(version):
    flags = [flag.replace("workers", "wrokers") for flag in printed_flags(version, "--workers=1")]
    assert "unknown option 'wrokers'. Did you mean 'workers'?" in refusal(version, rig.MODEL, flags)


def test_a_hybrid_recurrent_model_is_refused_on_v1(tmp_path):
    config = {
        "architectures": ["JambaForCausalLM"],
        "model_type": "jamba",
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_hidden_layers": 8,
        "num_experts": 1,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = [*printed_flags("0.32.0"), "--load-format=dummy", f"--tokenizer={rig.MODEL}"]
    assert "vLLM issue 39273" in refusal("0.32.0", tmp_path, flags)


def test_the_example_prints_the_same_for_both_methods(tmp_path):
    questions = tmp_path / "questions.jsonl"
    questions.write_text("".join(json.dumps({"turns": [text, "?"]}) + "\n" for text in PROMPTS))

    def report(method):
        flags = f"--method {method} --model_dir {rig.MODEL} --prompt_lookup_min 2 --num-prompts 3"
        flags += " --prompt-lookup-max 4 --num_spec_tokens 3 --output-len 16 --print-output --tp 1"
        example = [rig.PROGRAMS / "python", ROOT / "examples" / "spec_decode.py", *SMALL]
        arguments = [*flags.split(), "--dataset-name", "hf", "--dataset-path", questions]
        printed = run(*example, *arguments, env=rig.environment("0.32.0"), timeout_s=900).stdout
        return re.findall(r"^(?:generated text|mean acceptance|acceptance at).*", printed, re.M)

    ours = report("ngramd")
    assert ours == report("ngram")
    assert len(ours) == 3 + 1 + 3
    assert ours[3] != "mean acceptance length: 1.00"
