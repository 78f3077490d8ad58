"""The RL example, with a real engine on each of two Ray nodes."""

import contextlib
import ctypes
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from huggingface_hub import snapshot_download

from benchmarks.support.fleet_servers import leave_the_network, running_ray
from tests.real_vllm import rig
from tests.support.processes import IN_DEV_SHM, ROOT, run, wait_until

CLONE_NEWNS = 0x20000


def is_network_in_use():
    """Whether any process is left in the network namespace that this thread has made."""
    ours = os.readlink("/proc/thread-self/ns/net")
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/net") == ours:
                return True
    return False


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_second_epoch_drafts_from_the_first_after_sleep_and_new_weights():
    snapshot_download(rig.MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    variables = rig.environment("0.32.0") | IN_DEV_SHM | {"HF_HUB_OFFLINE": "1"}
    engine = {"dtype": "float32", "enforce_eager": True, "max_model_len": 128}
    flags = ["--model", rig.MODEL, "--samples=1", "--max-tokens=24", "--temperature=0"]
    flags += ["--engine-options", json.dumps(engine)]
    flags += ["--ngramd-options", json.dumps({"deadline_ms": None, "min_confidence": 0})]
    python = str(rig.PROGRAMS / "python")

    def run_example():
        leave_the_network()
        # Ray kills its actors, whose engines then leave their segments behind.
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
        run("sh", "-c", "mount --make-rprivate / && mount -t tmpfs tmpfs /dev/shm")
        with running_ray(2, python, variables) as address:
            example, with_ray = ROOT / "examples" / "rl_rollouts.py", {"RAY_ADDRESS": address}
            result = run(python, example, *flags, env=variables | with_ray, timeout_s=1500)
        # vLLM's workers end by themselves, a while after Ray has killed their engines.
        wait_until(lambda: not is_network_in_use(), 120)
        return result.stdout

    with ThreadPoolExecutor(1) as thread:  # So that this process's other tests keep their network.
        printed = thread.submit(run_example).result()
    first, second = map(int, re.findall(r"^epoch \d: 96 tokens, (\d+)%", printed, re.M))
    assert first < second > 75
