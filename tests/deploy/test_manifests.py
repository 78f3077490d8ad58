"""No cluster and no Docker engine is at hand, so these check what can be checked without."""

import json
import re
import shutil
import sys

import kubernetes_validate
import pytest
import yaml

from ngramd.cli.main import main
from ngramd.integration.vllm.generations import Generation
from ngramd.integration.vllm.options import parse_options
from tests.support.processes import ROOT, run

MANIFESTS = sorted((ROOT / "deploy").glob("kubernetes-*.yaml"))
VARIABLES = {option.envvar for option in main.get_command(None, "start").params}


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.stem)
def test_a_manifest_fits_its_schema_and_names_what_exists(path):
    for document in yaml.safe_load_all(path.read_text()):
        kubernetes_validate.validate(document, "1.33", strict=True)
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(document | {"spec": {"typo": 1}}, "1.33", strict=True)
    assert set(re.findall(r"NGRAMD_\w+", path.read_text())) <= VARIABLES
    config = json.loads(re.search(r"'(\{\"method.*)'", path.read_text())[1])
    assert parse_options(config["speculator_options"], 8, Generation.V2).name == "default"


def test_what_the_dockerfile_copies_builds_the_package(tmp_path):
    text = (ROOT / "Dockerfile").read_text()
    for line in re.findall(r"^COPY (.*) /source/", text, re.M):
        for part in line.split():
            copy = shutil.copytree if (ROOT / part).is_dir() else shutil.copy
            copy(ROOT / part, tmp_path / part)
    run(sys.executable, "-m", "build", "--wheel", cwd=tmp_path)
    assert len(list(tmp_path.glob("dist/ngramd-*.whl"))) == 1
    assert set(re.findall(r"NGRAMD_\w+", text)) <= VARIABLES
