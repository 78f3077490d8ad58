"""No cluster and no Docker engine is at hand, so these check what can be checked without."""

import json
import os
import re
import shutil
import sys

import kubernetes_validate
import pytest
import yaml

from ngramd.cli.main import main
from ngramd.daemon.supervisor.metrics import LIVENESS_PATH
from ngramd.integration.vllm.generations import Generation
from ngramd.integration.vllm.options import parse_options
from ngramd.shm.segment.file import FOLDER_VARIABLE
from tests.support.processes import ROOT, freeze, run, thaw, wait_until, worker_pids

MANIFESTS = sorted((ROOT / "deploy").glob("kubernetes-*.yaml"))
VARIABLES = {option.envvar for option in main.get_command(None, "start").params} | {FOLDER_VARIABLE}


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.stem)
def test_a_manifest_fits_its_schema_and_names_what_exists(path):
    for document in yaml.safe_load_all(path.read_text()):
        kubernetes_validate.validate(document, "1.33", strict=True)
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(document | {"spec": {"typo": 1}}, "1.33", strict=True)
    assert set(re.findall(r"NGRAMD_\w+", path.read_text())) <= VARIABLES
    config = json.loads(re.search(r"'(\{\"method.*)'", path.read_text())[1])
    assert parse_options(config["speculator_options"], 8, Generation.V2).name == "default"


def pods_of(path):
    documents = yaml.safe_load_all(path.read_text())
    return [document["spec"].get("template", document) for document in documents]


def containers_of(path):
    """By name, each with its variables and the volume at each of its mount points."""
    found = {}
    for spec in (pod["spec"] for pod in pods_of(path)):
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for one in spec.get("initContainers", []) + spec["containers"]:
            found[one["name"]] = one | {
                "env": {entry["name"]: entry.get("value") for entry in one.get("env", [])},
                "mounts": {m["mountPath"]: volumes[m["name"]] for m in one["volumeMounts"]},
            }
    return found


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.stem)
def test_a_manifest_shares_only_the_segments_and_restarts_only_a_hung_daemon(path):
    containers = containers_of(path)
    daemon, engine = containers["ngramd"], containers["vllm"]
    ours, theirs = (one["mounts"][one["env"][FOLDER_VARIABLE]] for one in (daemon, engine))
    assert ours == theirs != engine["mounts"]["/dev/shm"]
    assert engine["mounts"]["/dev/shm"]["emptyDir"]["sizeLimit"]
    assert {one["imagePullPolicy"] for one in containers.values()} == {"IfNotPresent"}
    assert "NGRAMD_NAMESPACE_METRICS" not in daemon["env"]
    liveness = {"path": LIVENESS_PATH, "port": int(daemon["env"]["NGRAMD_METRICS_PORT"])}
    probes = {key: value["httpGet"] for key, value in daemon.items() if key.endswith("Probe")}
    assert probes == {"startupProbe": liveness, "livenessProbe": liveness}


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.stem)
def test_one_pod_monitor_finds_a_manifests_daemon_as_the_alerts_job(path):
    labels, (port,) = pods_of(path)[0]["metadata"]["labels"], containers_of(path)["ngramd"]["ports"]
    (endpoint,) = (
        monitor["spec"]["podMetricsEndpoints"][0]
        for monitor in yaml.safe_load_all((ROOT / "deploy" / "podmonitors.yaml").read_text())
        if monitor["spec"]["selector"]["matchLabels"].items() <= labels.items()
    )
    assert endpoint["port"] == port["name"]
    assert {"targetLabel": "job", "replacement": "ngramd"} in endpoint["relabelings"]


def test_what_the_dockerfile_copies_builds_the_package(tmp_path):
    text = (ROOT / "Dockerfile").read_text()
    for line in re.findall(r"^COPY (.*) /source/", text, re.M):
        for part in line.split():
            copy = shutil.copytree if (ROOT / part).is_dir() else shutil.copy
            copy(ROOT / part, tmp_path / part)
    run(sys.executable, "-m", "build", "--wheel", cwd=tmp_path)
    assert len(list(tmp_path.glob("dist/ngramd-*.whl"))) == 1
    assert set(re.findall(r"NGRAMD_\w+", text)) <= VARIABLES


def test_the_images_health_check_fails_only_for_a_daemon_that_is_missing_or_hung(
    name, start_daemon
):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    command = re.search(r"^HEALTHCHECK .* CMD (.*)", text, re.M)[1]
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]

    def passes():
        variables = {"NGRAMD_NAME": name, "PATH": path}
        return run("sh", "-c", command, env=variables, check=False).returncode == 0

    assert not passes()
    supervisor = start_daemon(1)
    freeze(worker_pids(name)[0])  # That fails `ngramd status`, and the supervisor mends it.
    assert passes()
    freeze(supervisor.pid)
    try:
        wait_until(lambda: not passes())
    finally:
        thaw(supervisor.pid)
