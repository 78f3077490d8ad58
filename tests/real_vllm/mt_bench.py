"""Run the example on MT-bench in real vLLM: with its own `ngram`, and with ngramd at TP 1 and 2.

make test-vllm  # Builds the environment.
.venv/bin/python -m tests.real_vllm.mt_bench mt_bench.jsonl
"""

import re
import sys

from tests.real_vllm import rig
from tests.support.processes import ROOT, run

FLAGS = (
    f"--model-dir {rig.MODEL} --dtype float32 --enforce-eager --num-prompts 80 --output-len 128 "
    "--prompt-lookup-min 5 --prompt-lookup-max 15 --num-spec-tokens 15"
)


def report(questions, method, tp):
    # With the engine in the example's own process, every run schedules alike.
    variables = rig.environment(rig.INSTALLED_VERSION, tp) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    example = [rig.PROGRAMS / "python", ROOT / "examples" / "spec_decode.py", *FLAGS.split()]
    arguments = ["--method", method, "--tp", tp, "--dataset-path", questions]
    with rig.sweeping_vllms_segments():
        printed = run(*example, *arguments, env=variables, timeout_s=3600, cwd=None).stdout
    lines = re.findall(r"^(?:draft|accept|mean acceptance).*", printed, re.M)
    print(f"{method}, TP {tp}: {', '.join(lines[:4])}", flush=True)
    return lines


if __name__ == "__main__":
    first, *others = (
        report(sys.argv[1], *way) for way in [("ngram", 1), ("ngramd", 1), ("ngramd", 2)]
    )
    if not first or any(other != first for other in others):
        sys.exit("the figures differ")
