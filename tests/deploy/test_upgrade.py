"""The order in docs/operations.md, from the released 6f60da3."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from ngramd.shm.admin.control import read_status
from ngramd.shm.wire.layout import WIRE_VERSION
from tests.support.corpus import held
from tests.support.processes import ROOT, ngramd, run, wait_until

# A stand-in for vLLM's runner around the real adapter. For each line it decodes one response.
ENGINE = """
import json, logging, sys
from types import SimpleNamespace
import numpy as np
from benchmarks.support.stand_in_runner import RequestState, StandInRunner, new_vllm_config
logging.basicConfig(level="INFO")
options = {"name": sys.argv[1], "namespace": "a", "deadline_ms": 2000, "min_confidence": 0}
runner = StandInRunner(new_vllm_config(options, 4, 2, 200))
sampling = SimpleNamespace(extra_args=None, eos_token_id=None, stop_token_ids=None, max_tokens=None)
for number, line in enumerate(sys.stdin):
    tokens, drafted = np.array([[0, *json.loads(line)] + [0] * 100], np.int32), 0
    state = RequestState(prompt_token_ids=[0], num_prompt_tokens=1, sampling_params=sampling)
    runner.requests.clear()
    runner.requests[str(number)], runner.input_batch.req_ids = state, [str(number)]
    for length, token in enumerate(json.loads(line), 2):
        state.output_token_ids.append(token)
        lengths = np.array([length], np.int32)
        drafted += len(runner.drafter.propose([[token]], lengths, tokens, slot_mappings=None)[0])
    print(drafted, flush=True)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The variables under which Python runs that release."""
    folder = tmp_path_factory.mktemp("released")
    (folder / "ngramd").mkdir()
    run("sh", "-c", f"git archive 6f60da3 shm daemon integration cli | tar -xC {folder}/ngramd")
    (folder / "benchmarks").symlink_to(ROOT / "benchmarks")  # For the stand-in runner.
    return {"env": {"PYTHONPATH": str(folder)}, "cwd": folder}


@pytest.fixture(autouse=True)
def _in_dev_shm(monkeypatch):
    monkeypatch.delenv("NGRAMD_SHM_DIR")  # The released code knows no other folder.


@contextlib.contextmanager
def engine(name, log, env=None, cwd=ROOT):
    """Yield a function that serves a response, and returns how many tokens were drafted."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", ENGINE, name]
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, env=os.environ | (env or {}), cwd=cwd, stderr=file, **pipes
        ) as process,
    ):

        def serve(response):
            process.stdin.write(json.dumps(response) + "\n")
            return int(process.stdout.readline() or pytest.fail(log.read_text()))

        yield serve


@pytest.mark.timeout(900)
def test_engines_serve_throughout_and_the_corpus_comes_through(released, name, tmp_path):
    start = "start", "--name", name, "--detach", "--workers=1", "--state-dir", tmp_path / "state"
    old_log, new_log, text = tmp_path / "old", tmp_path / "new", list(range(10, 60))
    ngramd(*start, timeout_s=600, **released)
    with contextlib.ExitStack() as running:
        running.callback(ngramd, "stop", "--name", name, check=False)
        old = running.enter_context(engine(name, old_log, **released))
        assert old(text) == 0 < old(text)
        ngramd("corpus", "export", before := tmp_path / "before", "--name", name, **released)

        new = running.enter_context(engine(name, new_log))  # Out of order: before its daemon.
        assert new(text[:5]) == 0
        said = f"uses wire version 3 and this program uses {WIRE_VERSION}"
        assert said in new_log.read_text()
        assert said in ngramd("status", "--name", name, check=False).stderr

        ngramd("stop", "--name", name)
        assert old(text) == new(text[:5]) == 0
        ngramd(*start)
        said = f"uses wire version {WIRE_VERSION} and this program uses 3"
        wait_until(lambda: old(text) == 0 and said in old_log.read_text())
        assert said in ngramd("status", "--name", name, check=False, **released).stderr
        assert [tokens for _, tokens in held(name)] == [text, text]
        assert "imported 0 " in ngramd("corpus", "import", before, "--name", name).stdout
        wait_until(lambda: new(text) > 100)  # From what the old engine wrote.
        assert len(read_status(name).clients) == 1
