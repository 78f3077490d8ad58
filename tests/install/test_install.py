"""The product runs outside the checkout, in a new environment with none of the extras."""

import sys
import zipfile

import pytest

from tests.support.processes import ROOT, run

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)  # Through an sdist.
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_all_the_source_and_only_under_ngramd(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    tracked = run("git", "ls-files", "shm", "daemon", "integration", "cli").stdout.split()
    assert packed == {f"ngramd/{name}" for name in tracked}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from(source, wheel, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": "", "XDG_CACHE_HOME": str(tmp_path)}}
    run(programs / "pip", "install", requirement, cwd=tmp_path, timeout_s=900)
    assert run(programs / "python", "-c", "import torch", check=False, **outside).returncode == 1
    assert "tokens per step: " in run(programs / "ngramd", "demo", **outside).stdout
