"""Two hosts on one machine, each with its own network, /dev/shm and processes, and a cable.

The namespaces have no names, so they end with their first process, however the test does.
"""

import contextlib
import shutil
import subprocess

import pytest

from tests.support.processes import ROOT, run

INTERFACE = "cable"
ADDRESSES = ("10.0.0.1", "10.0.0.2")  # Neither host has a route to anything else.
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_BOOT = "mount -t tmpfs tmpfs /dev/shm && ip link set lo up && echo up && exec cat"


@contextlib.contextmanager
def two_hosts():
    """Yield, for each host, the words that run a command on it."""
    for program in ("unshare", "nsenter", "ip"):
        if not shutil.which(program):
            pytest.skip(f"there is no `{program}`: install util-linux and iproute2")
    with _host() as first, _host() as second:
        ends = [[INTERFACE, "netns", pid] for pid in (first, second)]
        cable = ["ip", "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1]]
        if refusal := run(*cable, check=False).stderr:
            pytest.skip(f"this machine cannot make a veth pair: {refusal}")
        hosts = [_entering(first), _entering(second)]
        for host, address in zip(hosts, ADDRESSES, strict=True):
            run(*host, "ip", "address", "add", f"{address}/30", "dev", INTERFACE)
            run(*host, "ip", "link", "set", INTERFACE, "up")
        yield hosts


@contextlib.contextmanager
def _host():
    """Yield a process in the host's namespaces. When its input closes, all in them are killed."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*_UNSHARE, "sh", "-c", _BOOT], text=True, **pipes) as holder:
        if holder.stdout.readline() != "up\n":
            pytest.skip(f"this machine cannot make namespaces: {holder.stderr.read()}")
        yield holder.pid


def _entering(pid):
    namespaces = ["--net", "--mount", f"--pid=/proc/{pid}/ns/pid_for_children"]
    return ["nsenter", "--target", pid, *namespaces, "env", "--chdir", ROOT]
