"""A copy of the package that has a third drafter, compiled once from a cold cache.

It shows what a new drafter takes, and that a running daemon needs its files no more.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.support.fleet_servers import free_port
from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.control import read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from tests.support.corpus import list_sizes
from tests.support.logs import as_jsonl
from tests.support.processes import (
    ROOT,
    kill,
    ngramd,
    run,
    scrape,
    unique_name,
    wait_until,
    worker_pids,
)

WATCH_COMPILER = """
import os
from numba.core import event
class Listener(event.Listener):
    def on_start(self, event):
        print("compiling", file=open(os.environ["COMPILE_LOG"], "a"))
    def on_end(self, event):
        pass
event.register("numba:compile", Listener())
"""


def register_drafter(path):
    """Make the only edits that lie outside the drafter's own folder."""
    body = ast.parse(path.read_text()).body
    (options,) = (one for one in body if getattr(one, "name", None) == "DraftOptions")
    body.insert(body.index(options), ast.parse('DRAFTERS["counting"] = Traits()'))
    options.body.append(ast.parse('stride: int = _own("counting", 1, Count(9), "a gap")').body[0])
    path.write_text("\n".join(map(ast.unparse, body)))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder, name, port = tmp_path_factory.mktemp("release"), unique_name(), free_port()
    package = folder / "ngramd"
    for part in ("shm", "daemon", "integration", "cli"):
        shutil.copytree(ROOT / part, package / part)
    own_folder = Path(__file__).with_name("counting")
    shutil.copytree(own_folder, package / "daemon/drafters/counting")
    register_drafter(package / "shm/options.py")
    log = folder / "compiles"
    env = {"PYTHONPATH": str(folder), "NUMBA_CACHE_DIR": str(folder), "COMPILE_LOG": str(log)}
    flags = ["--name", name, "--workers=1", "--state-dir", folder, "--metrics-port", port]
    program = WATCH_COMPILER + "from ngramd.cli.main import main; main()"
    command = [sys.executable, "-c", program, "start", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | env) as daemon:
        try:
            assert b"is ready" in daemon.stdout.readline()
            compiled = log.read_text()
            yield SimpleNamespace(**locals())
        finally:
            daemon.terminate()


def run_in(other, program):
    return run(sys.executable, "-c", WATCH_COMPILER + program, env=other.env).stdout


def test_a_third_drafter_drafts_beside_the_others_and_nothing_compiles_after_ready(other):
    kill(worker_pids(other.name)[0])
    program = f"""
import numpy as np
from ngramd.shm import Client, DraftOptions
from tests.support.traffic import Traffic
with Client.connect({other.name!r}, None) as client:
    for drafter in ("ngram", "suffix"):
        Traffic(client, 0, 20, drafter=drafter).check_steps(20)
    options = [DraftOptions(drafter="counting", stride=3), DraftOptions(prompt_lookup_min=1)]
    requests = [client.open(np.arange(9, dtype="u1"), each) for each in options]
    print(client.propose(requests, np.ones((2, 1), "i2"), 3).tolist())
"""
    assert run_in(other, program) == "[[4, 7, 10], [2, 3, 4]]\n"
    assert other.log.read_text() == other.compiled != ""


def test_its_option_is_a_flag_and_an_engines_option(other):
    (log := other.folder / "log").write_text(
        as_jsonl([{"prompt": [0], "response": list(range(0, 110, 5))}])
    )
    flags = ["--name", other.name, "--drafter=counting", "--stride=5", "-k2", "--json"]
    assert json.loads(ngramd("replay", log, *flags, env=other.env).stdout)["tokens_per_step"] == 3
    assert "--stride" in ngramd("vllm-config", "--help", env=other.env).stdout
    program = f"""
from tests.support.stand_in_engines import V1Engine, new_config
engine = V1Engine(new_config(name={other.name!r}, stride=2))
engine.add("a", [1])
print(engine.step(a=[10]))
"""
    assert run_in(other, program) == "[[12, 14, 16, 18, 20]]\n"


def test_a_client_with_other_drafters_is_refused(other):
    with pytest.raises(DaemonError, match="has other drafters than this program"):
        Client.connect(other.name)


def test_a_running_daemon_goes_on_when_its_package_is_replaced(other):
    """It comes last, as it ends the daemon."""
    program = f"""
import pathlib, psutil
from ngramd.shm import Client
from tests.support.processes import kill
from tests.support.suffix_traffic import *
with Client.connect({other.name!r}, None) as client:
    for path in pathlib.Path({str(other.package)!r}).rglob("*.*"):
        path.is_file() and path.write_text("half written")
    respond(client, "before", novel_text(50))
    for child in psutil.Process({other.daemon.pid}).children():
        kill(child.pid)
    assert knows(client, "before", novel_text(50))
"""
    run_in(other, program)
    wait_until(lambda: read_status(other.name).restarts > 0)
    assert "ngramd_steps" in {family.name for family in scrape(other.port)}
    forget_namespace(other.name, "traffic")
    (log := other.folder / "log").write_text(as_jsonl([{"prompt": [0], "response": [1, 2]}]))
    ngramd("corpus", "import", log, "--name", other.name, "--namespace=after")
    assert list_sizes(other.name) == [("after", 1, 2), ("before", 1, 50)]
    stop_daemon(other.name)
    assert other.daemon.wait() == 0
    assert b"after" in (other.folder / "corpus.snapshot").read_bytes()
