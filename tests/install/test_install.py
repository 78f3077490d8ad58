"""The product runs outside the checkout, in a new environment with none of the extras."""

import json
import shutil
import sys
import zipfile

import pytest
from packaging.version import Version

from tests.support.processes import ROOT, run

pytestmark = pytest.mark.timeout(1200)

# The oldest and the newest of each. vLLM pins that oldest numba.
PYTHONS = ("3.10", "3.15")
NUMBAS = ("0.65.0", "0.68.*")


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


def check_the_demo(programs, folder, *requirements):
    outside = {"cwd": folder, "env": {"PYTHONPATH": "", "XDG_CACHE_HOME": str(folder)}}
    run(programs / "python", "-m", "pip", "install", *requirements, cwd=folder, timeout_s=900)
    assert run(programs / "python", "-c", "import torch", check=False, **outside).returncode == 1
    assert "tokens per step" in run(programs / "ngramd", "demo", **outside).stdout
    flags = ("--drafter=suffix", "--workers=1", "--json")
    printed = run(programs / "ngramd", "replay", ROOT / "cli/demo_trace.jsonl", *flags, **outside)
    assert json.loads(printed.stdout)["accepted_tokens"] > 0
    # An engine that starts before its daemon waits on one of these.
    vacant = "from ngramd.shm.segment.mapping import Segment; print(Segment.vacant('a').is_vacant)"
    assert run(programs / "python", "-c", vacant, **outside).stdout == "True\n"


@pytest.mark.long
def test_the_demo_runs_from_a_git_url(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    check_the_demo(tmp_path / "venv" / "bin", tmp_path, f"git+{ROOT.as_uri()}")


def test_the_numbas_that_are_tested_are_the_bounds_of_what_is_accepted():
    (oldest, newest) = (Version(numba.removesuffix(".*")) for numba in NUMBAS)
    bounds = f"numba>={oldest.major}.{oldest.minor},<{newest.major}.{newest.minor + 1}"
    assert f'"{bounds}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(("python", "numba"), list(zip(PYTHONS, NUMBAS, strict=True)))
def test_the_demo_runs_from_the_wheel_on_conda_forges_python(wheel, tmp_path, python, numba):
    assert shutil.which("micromamba"), "install micromamba"
    create = ["micromamba", "create", "-qyp", tmp_path / "env", "--override-channels"]
    run(*create, "-c", "conda-forge", f"python={python}", "pip", timeout_s=900)
    check_the_demo(tmp_path / "env" / "bin", tmp_path, wheel, f"numba=={numba}")
