"""Run `vllm serve` on loopback, with the flags that `ngramd vllm-config` prints."""

import contextlib
import json
import os
import shlex
import subprocess
import urllib.request

from benchmarks.support.fleet_servers import free_port
from tests.real_vllm import rig
from tests.support.processes import run, wait_until

API_KEY = "the-key"  # For a server that is given it.
SMALL = ["--dtype=float32", "--enforce-eager", "--max-model-len=128"]
SERVE = [rig.PROGRAMS / "python", "-m", "vllm.entrypoints.cli.main", "serve"]


def printed_flags(version, *arguments):
    command = [rig.PROGRAMS / "ngramd", "vllm-config", *arguments]
    return shlex.split(run(*command, env=rig.environment(version)).stdout)


def loopback_flags():
    return ["--host", "127.0.0.1", "--port", str(free_port())]


@contextlib.contextmanager
def serving(version, flags, log_path, more_headers=None):
    """Yield a function that asks the server, once it is up."""
    address = loopback_flags()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None, api_key=API_KEY):
        data = body and json.dumps(body).encode()
        url = f"http://127.0.0.1:{address[-1]}{path}"
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}
        request = urllib.request.Request(url, data, headers | (more_headers or {}))
        with opener.open(request, timeout=600) as response:
            return response.read().decode()

    ask.port = int(address[-1])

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
