"""A real Valkey and a real Ray, on loopback alone, for the fleet's benchmarks and tests."""

import contextlib
import ctypes
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final

import psutil

VALKEY: Final = Path(__file__).parents[2] / "build" / "valkey" / "bin" / "valkey-server"
RAY_VARIABLES: Final = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It then takes 127.0.0.1, and looks for no other.
}
_CLONE_NEWNET: Final = 0x40000000
_START_TIMEOUT_S: Final = 120
_CLUSTER: Final = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for _ in range(int(sys.argv[1])):
    cluster.add_node(num_cpus=1, include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
"""


def leave_the_network() -> None:
    """This thread, and what it starts from now on, have only a loopback of their own."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "a network namespace needs root")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Valkey:
    """It saves nothing, so it starts empty."""

    def __init__(self, *flags: str, port_flag: str = "--port") -> None:
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._flags = ["--port", "0", port_flag, str(self.port), *flags]
        self.start()

    def start(self) -> None:
        command = [str(VALKEY), "--bind", "127.0.0.1", "--save", "", *self._flags]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _await_port(self.process, self.port)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def running_ray(
    nodes: int, python: str = sys.executable, variables: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Yield the head's address. Call `leave_the_network` first, as Ray listens on all of it."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    os.environ.update(RAY_VARIABLES, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as running:
        # With no such file the head asks the clouds' metadata services, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        environment = {
            **os.environ,
            **(variables or {}),
            "HOME": home,
            "RAY_TMPDIR": home,
            "XDG_CACHE_HOME": cache,
        }
        command, pipe = [python, "-c", _CLUSTER, str(nodes)], subprocess.PIPE
        cluster = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe)
        running.enter_context(cluster)
        running.callback(_stop_family, cluster)
        assert cluster.stdout
        if not (address := cluster.stdout.readline().decode().strip()):
            raise RuntimeError("Ray did not start")
        yield address


def log_actors() -> set[int]:
    """The pids of the fleets' logs on a Ray that this process started."""
    family = {one.pid for one in psutil.Process().children(recursive=True)}
    everyone = psutil.process_iter(["name"])  # It passes over those that end meanwhile.
    return family & {one.pid for one in everyone if one.info["name"].startswith("ray::Topics")}


def _stop_family(parent: "subprocess.Popen[bytes]") -> None:
    """Not `ray stop`, which ends every Ray on the machine."""
    family = psutil.Process(parent.pid).children(recursive=True)
    parent.kill()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _await_port(process: "subprocess.Popen[bytes]", port: int) -> None:
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline_s:
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    process.kill()
    raise RuntimeError(f"{process.args!r} did not start")
