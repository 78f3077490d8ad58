"""Real SGLang's EAGLE worker with ngramd beside its head. Most workloads dictate their widths."""

import json
import os

import pytest

from ngramd.integration.sglang.flags import environment
from tests.real_sglang import rig
from tests.real_sglang.beside_head import HEAD_LEN, PROMPTS, TOKENS, is_drafted

pytestmark = pytest.mark.timeout(1800)

ENGINE = rig.ON_A_CPU | {"dtype": "float32", "skip_tokenizer_init": True, "log_level": "info"}
ENGINE |= {"max_total_tokens": 2048, "chunked_prefill_size": 32, "max_running_requests": 4}
ENGINE |= {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1}
ENGINE |= {"speculative_num_steps": HEAD_LEN, "speculative_num_draft_tokens": HEAD_LEN + 1}


def run_engine(out, workloads, daemon=None, variables=(), **arguments):
    """With the name of a `daemon` it is a hybrid. Return its results, and its log."""
    options = {"hybrid": True, "name": daemon, "deadline_ms": None} if daemon else {}
    variables = rig.CPU_VARIABLES | environment(options) | {"RIG_HEAD": "1"} | dict(variables)
    job = {"engine": ENGINE | arguments, "workloads": workloads, "daemon": daemon, "out": str(out)}
    ran = rig.run_python(
        "-m", "tests.real_sglang.beside_head", json.dumps(job), variables=variables
    )
    return json.loads(out.read_text()) | {"log": ran.stdout + ran.stderr}
