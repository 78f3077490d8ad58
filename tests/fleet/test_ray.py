"""A fleet on a real Ray of two nodes."""

import json
import re
import subprocess
import sys

import pytest

from benchmarks.support.fleet_servers import log_actors, running_ray
from ngramd.shm.admin.control import read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from tests.fleet import hosts
from tests.support.corpus import add, saved
from tests.support.forking import restoring_variables
from tests.support.processes import NGRAMD, freeze, kill, run, thaw, wait_until

# As when a job's environment brings ngramd: only a process with the job's variable can import it.
NO_NGRAMD = """
import os, sys
if "JOB_HAS_NGRAMD" not in os.environ:
    sys.modules["ngramd"] = None
"""
# The example as it is, but with a state folder for each daemon, and no model in its engines.
EXAMPLE = """
import argparse, json, os, sys, tempfile, ray
from ngramd.shm import Client, DraftOptions, PrivateDaemon
class Engine:
    def __init__(self, daemon_name, namespace, seed, arguments):
        self.client, self.namespace = Client.connect(daemon_name, None), namespace
    def generate(self):
        request = self.client.open([], DraftOptions(drafter="suffix", namespace=self.namespace))
        self.client.propose([request], [[1, 2, 3]], 1)
        self.client.finish(request)
        return {"gpus": len(ray.get_gpu_ids()), "namespace": self.namespace}
folder = sys.argv[1]
def keeping_state(fleet):
    return PrivateDaemon(1, fleet=fleet, state_dir=tempfile.mkdtemp(dir=folder))
example = {"__name__": "__main__"}
exec(open("examples/rl_rollouts.py").read().partition("if __name__")[0], example)
example.update(Engine=Engine, PrivateDaemon=keeping_state)
ray.init(sys.argv[2], runtime_env={"env_vars": {"JOB_HAS_NGRAMD": "1"}}, log_to_driver=False)
arguments = argparse.Namespace(engine_options=json.loads(sys.argv[3]))
with example["running_engines"](arguments) as engines:
    print(json.dumps(ray.get([engine.generate.remote() for engine in engines])), flush=True)
os._exit(0)
"""
TASK_HISTORY = """
import sys, time, ray
from ray.core.generated.gcs_pb2 import TaskEvents
ray.init(sys.argv[1])
def marker():
    pass
def names():
    events = ray._private.state.state._connect_and_get_accessor().get_task_events()
    return {TaskEvents.FromString(event).task_info.name for event in events}
ray.get(ray.remote(num_cpus=0)(marker).remote())
while "marker" not in names():
    time.sleep(0.1)
print(*names())
"""


@pytest.fixture(scope="module")
def ray_url(tmp_path_factory):
    """Each node claims two GPUs, which Ray counts out and nothing here uses."""
    (site := tmp_path_factory.mktemp("site")).joinpath("sitecustomize.py").write_text(NO_NGRAMD)
    variables = {"PYTHONPATH": str(site), "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}'}
    with restoring_variables(), running_ray(2, variables=variables) as address:
        yield f"ray://{address}"


def run_example(ray_url, folder, check=True, **engine_options):
    arguments = folder, ray_url.removeprefix("ray://"), json.dumps(engine_options)
    return run(sys.executable, "-c", EXAMPLE, *arguments, check=check)


def test_hosts_share_and_forget_and_stay_out_of_the_task_history(
    host, ray_url, monkeypatch, checkout_at_the_root
):
    monkeypatch.setenv("RAY_ADDRESS", ray_url.removeprefix("ray://"))
    hosts.check_sharing(host, "ray://auto")
    tasks = run(sys.executable, "-c", TASK_HISTORY, "auto").stdout.split()
    assert "marker" in tasks
    assert "Topics.carry_out" not in tasks


def test_a_daemon_below_uv_run_joins_its_fleet(name, ray_url, tmp_path):
    (tmp_path / "run").write_text('"$@"; exit')  # Ray knows uv by an ancestor's command line.
    uv_run = "bash", "-c", 'exec -a uv bash run "$@"', "-"
    start = *NGRAMD, "start", "--name", name, "--workers=1", "--fleet", f"{ray_url}#uv"
    with subprocess.Popen([*uv_run, *start], cwd=tmp_path, stdout=subprocess.PIPE) as uv:
        assert b"is ready" in uv.stdout.readline()
        try:
            add(name, ("a", [1, 2, 3]))
            wait_until(lambda: read_status(name).fleet.sent_tokens, 60)
        finally:
            stop_daemon(name)


def test_the_example_gives_out_gpus_saves_and_leaves_no_actor(ray_url, tmp_path):
    before = log_actors()
    first, second = json.loads(run_example(ray_url, tmp_path, tensor_parallel_size=2).stdout)
    assert first == second == {"gpus": 2, "namespace": first["namespace"]}
    assert re.fullmatch(r"job-[0-9a-f]{8}", first["namespace"])
    snapshots = [saved(path) for path in tmp_path.glob("*/corpus.snapshot")]
    assert [one[0] for one in snapshots] == [(first["namespace"], [1, 2, 3])] * 2
    wait_until(lambda: log_actors() <= before, 60)
    too_large = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    refused = run_example(ray_url, tmp_path, check=False, **too_large)
    assert "an engine needs 4 GPUs, and no node has more than 2" in refused.stderr


def test_a_frozen_or_killed_actor_costs_no_step_and_loses_no_forget(host, ray_url, tmp_path):
    before, url = log_actors(), f"{ray_url}#faults"
    names = [host(url), host(url)]
    add(names[0], ("acme", [1]))
    hosts.await_responses([names[1], away := host(url, state_dir=str(tmp_path))], [("acme", [1])])
    stop_daemon(away)
    forget_namespace(names[0], "acme")
    (actor,) = log_actors() - before
    with hosts.steady_traffic(names) as responses:
        freeze(actor)
        hosts.await_problem(names[0])
        thaw(actor)
        wait_until(lambda: not read_status(names[0]).fleet.problem)
        kill(actor)
        wait_until(lambda: log_actors() - before - {actor}, 60)
        hosts.await_more(responses)
    hosts.await_responses([*names, host(url, state_dir=str(tmp_path))], responses)
