"""The benchmarks that need vLLM run from end to end. Their figures mean nothing here."""

import json
import re

import pytest

from tests.real_vllm import rig
from tests.real_vllm.engine import PROMPTS
from tests.support.processes import run

PYTHON = [rig.PROGRAMS / "python", "-m"]


@pytest.mark.long
def test_the_gpus_compares_the_drafters_on_tritons_interpreter(tmp_path):
    record = {"prompt": [token % 7 for token in range(200)], "response": [1, 2]}
    (tmp_path / "trace.jsonl").write_text(json.dumps(record))
    flags = ["--device=cpu:0", "--steps=2", "--forward-size=8", "--case", 2, 40]
    result = run(
        *PYTHON, "benchmarks.engine.gpu_step", tmp_path, *flags, env=rig.environment("0.36.0")
    )
    for drafter in ("ngram", "suffix"):
        for contender in ("ngramd", "ngramd, blocking", "vLLM"):
            assert f"| 2 x 40 | {drafter} | {contender} |" in result.stdout
    assert "was the same from all" in result.stdout


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_engines_take_turns_at_the_same_requests(tmp_path):
    records = (json.dumps({"prompt": prompt, "response": "."}) for prompt in PROMPTS)
    (tmp_path / "chat.jsonl").write_text("\n".join(records))
    flags = f"--model {rig.MODEL} --case chat 2 3 --lookup 2 4"
    flags += " --prompt-len-max 64 --response-len-max 16"
    command = [*PYTHON, "benchmarks.engine.engine_speed", tmp_path, *flags.split()]
    result = run(*command, env=rig.environment("0.32.0"), check=False, timeout_s=1700)
    assert "| responses that ngramd changed | 0 |" in result.stdout, result.stderr
    assert re.search(r"^\| chat, 2 (\| \d+; \d+ / \d+ ){3}\|$", result.stdout, re.M)
    assert re.search(r"^\| chat, 2 (\| \d+\.\d+ ){5}\|$", result.stdout, re.M)
