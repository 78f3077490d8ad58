"""The GPU benchmark runs from end to end, with vLLM's kernels on Triton's interpreter."""

import json

from tests.real_vllm import rig
from tests.support.processes import run


def test_it_compares_the_drafters(tmp_path):
    record = {"prompt": [token % 7 for token in range(200)], "response": [1, 2]}
    (tmp_path / "trace.jsonl").write_text(json.dumps(record))
    flags = ["--device=cpu:0", "--steps=2", "--forward-size=8", "--case", 2, 40]
    benchmark = [rig.PROGRAMS / "python", "-m", "benchmarks.gpu_step", tmp_path, *flags]
    printed = run(*benchmark, env=rig.environment("0.35.0")).stdout
    assert "| 2 x 40 | ngram |" in printed
    assert "| 2 x 40 | suffix |" in printed
    assert "was the same from both" in printed
