"""What a user types: `vllm serve` with flags that cannot work, and the example."""

import json
import re

import pytest

from tests.real_vllm import rig
from tests.real_vllm.engine import PROMPTS
from tests.real_vllm.server import SERVE, SMALL, loopback_flags, printed_flags
from tests.support.processes import ROOT, run

pytestmark = pytest.mark.timeout(1800)

generations = pytest.mark.parametrize(
    "version", [pytest.param("0.32.0", marks=pytest.mark.long), "0.36.0"]
)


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


@pytest.mark.long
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
