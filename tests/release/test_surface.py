"""What was written against a release keeps working."""

import pickle
import sys
from pathlib import Path

from ngramd.shm import DraftOptions
from tests.release.surface import all_facts
from tests.support.processes import run

RELEASES = ["daa89de"]


def test_every_fact_of_each_release_still_holds():
    facts = all_facts()
    for release in RELEASES:
        pinned = Path(__file__).with_name(f"{release}.txt").read_text().splitlines()
        assert len(pinned) > 300
        assert [fact for fact in pinned if fact not in facts] == []


def test_the_paths_that_vllm_is_given_lead_to_their_classes():
    program = """
import pkgutil, sys, types
from unittest import mock
for module in "distributed", "utils.gpu_sync_debug":
    sys.modules[f"vllm.{module}"] = mock.Mock()
hooks = types.SimpleNamespace(BaseSpeculator=type("Base", (), {}), NgramSpeculatorConfig=object)
for module in "speculator", "ngram.config":
    sys.modules[f"vllm.v1.worker.gpu.spec_decode.{module}"] = hooks
for path in sys.argv[1:]:
    print(pkgutil.resolve_name(f"ngramd.integration.{path}").__name__)
config = pkgutil.resolve_name("ngramd.integration.shims.v2_config.NgramdConfig")
print(pkgutil.resolve_name(config.speculator_class).__name__)
"""
    paths = [
        "VllmProposer",
        "shims.v1_proposer.VllmProposer",
        "shims.plugin.register",
        "shims.v2_config.NgramdConfig",
        "shims.v2_speculator.NgramdSpeculator",
    ]
    found = run(sys.executable, "-c", program, *paths).stdout.split()
    assert found == [*(path.split(".")[-1] for path in paths), "NgramdSpeculator"]


def test_options_that_a_release_pickled_still_load():
    pickled = Path(__file__).with_name("options-daa89de.pickle").read_bytes()
    assert pickle.loads(pickled) == DraftOptions(drafter="suffix", namespace="a", stop_tokens=[2])


def test_the_list_of_drafters_is_where_the_example_found_it():
    from ngramd.shm.options import DRAFTERS

    assert {"ngram", "suffix"} <= set(DRAFTERS)
