"""A real Valkey and a real Ray, on loopback alone, for the fleet's benchmarks and tests."""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final

import psutil

VALKEY: Final = Path(__file__).parents[1] / "build" / "valkey" / "bin" / "valkey-server"
RAY_VARIABLES: Final = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It then takes 127.0.0.1, and looks for no other.
}
_CLONE_NEWNET: Final = 0x40000000
_START_TIMEOUT_S: Final = 120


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
    os.environ.update(RAY_VARIABLES)
    port = free_port()
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as running:
        # With no such file the head asks the clouds' metadata services, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        environment = {**os.environ, **(variables or {}), "HOME": home, "XDG_CACHE_HOME": cache}
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={home}"]
        for number in range(nodes):
            flags = [f"--address=127.0.0.1:{port}"] if number else head
            node_port = free_port()
            flags += [f"--node-manager-port={node_port}", f"--object-store-memory={100 << 20}"]
            flags += ["--num-cpus=1", "--disable-usage-stats", "--node-ip-address=127.0.0.1"]
            command = [python, "-m", "ray.scripts.scripts", "start", "--block", *flags]
            node = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
            running.callback(_stop_node, node)
            _await_port(node, node_port)
        yield f"127.0.0.1:{port}"


def _stop_node(node: "subprocess.Popen[bytes]") -> None:
    """Not `ray stop`, which ends every Ray on the machine."""
    family = [] if node.poll() is not None else psutil.Process(node.pid).children(recursive=True)
    node.kill()
    node.wait()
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
