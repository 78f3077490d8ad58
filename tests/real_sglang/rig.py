"""Run real SGLang on a CPU, with stand-ins for its compiled parts. This shows behaviour, not speed.

`make test-sglang` installs its wheel into a venv of its own.
"""

import contextlib
import json
import os
import re
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from ngramd.integration.sglang.flags import environment
from tests.real_sglang import plans
from tests.support.processes import LOOPBACK, ROOT, run

PYTHON = ROOT / "build" / "sglang" / "venv" / "bin" / "python"
MODEL = "openai-community/gpt2"  # Its heads divide by two, for TP 2.
STAND_INS = Path(__file__).with_name("stand_ins")
ON_A_CPU = {"device": "cpu", "attention_backend": "intel_amx"}
_PATH = os.pathsep.join(filter(None, [str(STAND_INS), str(ROOT), os.environ.get("PYTHONPATH")]))
CPU_VARIABLES = {"SGLANG_USE_CPU_ENGINE": "1", "PYTHONPATH": _PATH, "OMP_NUM_THREADS": "1"}
CPU_VARIABLES |= {"TORCHDYNAMO_DISABLE": "1"}  # To compile the sampler would take a minute.

# SGLang looks for its address, and some of its ports listen on all. So it gets only loopback.
_ALONE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_ON_THIS_HOST = LOOPBACK | {
    "SGLANG_HOST_IP": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def run_python(*arguments, variables, python=PYTHON, check=True):
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with _sweeping_sglangs_segments(), tempfile.TemporaryDirectory() as folder:
        variables = variables | {plans.FOLDER_VARIABLE: folder}
        command = [*_ALONE, python, *arguments]
        return run(*command, env=_ON_THIS_HOST | variables, check=check, timeout_s=1200)


def run_module(name, *arguments, variables=None):
    """Run one of this folder's programs on a CPU, and return what it found."""
    variables = CPU_VARIABLES | (variables or {})
    printed = run_python("-m", f"tests.real_sglang.{name}", *arguments, variables=variables).stdout
    return json.loads(re.search("^found: (.*)", printed, re.M)[1])


def run_engine(out, workloads, options=None, variables=CPU_VARIABLES, python=PYTHON, **arguments):
    """With `options`, even empty ones, it drafts with ngramd. Return its results, and its log."""
    engine = {"model_path": MODEL, "dtype": "float32", "log_level": "info"}
    engine |= {"max_total_tokens": 2048, "chunked_prefill_size": 32} | arguments
    if options is not None:
        engine["speculative_algorithm"] = "NGRAMD"
    job = json.dumps({"engine": engine, "workloads": workloads, "out": str(out)})
    variables = variables | environment(options or {})
    ran = run_python("-m", "tests.real_sglang.engine", job, variables=variables, python=python)
    return json.loads(out.read_text()) | {"log": ran.stdout + ran.stderr}


@contextlib.contextmanager
def _sweeping_sglangs_segments():
    """It kills its processes, which then leave theirs behind."""

    def theirs():
        patterns = "sglang_*", "sgl_shm_*", "sem.mp-*"
        return {path for pattern in patterns for path in Path("/dev/shm").glob(pattern)}

    before = theirs()
    try:
        yield
    finally:
        for path in theirs() - before:
            path.unlink(missing_ok=True)
