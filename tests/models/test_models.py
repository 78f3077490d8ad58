"""Check the protocol models with spin, and that it catches each one with a safeguard taken out."""

import shutil
from pathlib import Path

import pytest

from tests.support.processes import run


def verify(folder, model, *flags):
    assert shutil.which("spin"), "install spin, for instance with `apt-get install spin`"
    run("spin", *flags, "-a", Path(__file__).with_name(f"{model}.pml"), cwd=folder)
    run("cc", "-O1", "-DSAFETY", "-w", "-o", "pan", "pan.c", cwd=folder)
    return run("./pan", "-m1000000", cwd=folder).stdout


@pytest.mark.parametrize("model", ["doorbell", "lane", "corpus", "fleet"])
def test_the_model_holds_in_every_interleaving(tmp_path, model):
    report = verify(tmp_path, model)
    assert "errors: 0" in report, report
    assert "too small" not in report
    assert "not completed" not in report


@pytest.mark.parametrize(
    ("model", "flaw"),
    [
        ("doorbell", "NO_SLEEPER_FENCE"),
        ("doorbell", "NO_WAKER_FENCE"),
        ("doorbell", "NO_WAKEUP_COUNT"),
        ("lane", "NO_VACATE"),
        ("lane", "NO_DISOWN"),
        ("lane", "NO_CLEARING"),
        ("corpus", "NO_STAMP"),
        ("corpus", "NO_KEY"),
        ("corpus", "NO_SECOND_TRY"),
        ("corpus", "NO_COPY_FIRST"),
        ("fleet", "NO_LEDGER"),
        ("fleet", "NO_LOCK"),
        ("fleet", "NO_CATALOG"),
        ("fleet", "NO_OFFERING_AGAIN"),
        ("fleet", "NO_KEEPING_OF_FORGETS"),
    ],
)
def test_each_safeguard_is_needed(tmp_path, model, flaw):
    assert "errors: 1" in verify(tmp_path, model, f"-D{flaw}")
