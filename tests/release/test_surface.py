"""A program that follows the last release's docs keeps working, or has an upgrade step."""

from pathlib import Path

from tests.release.surface import all_facts

RELEASE = "6f60da3"
# CHANGELOG.md has the upgrade step for each.
CHANGED = [
    "ngramd corpus forget --name is text, by default 'default'",
    "ngramd replay --drafter is choice, by default 'ngram'",
    "ngramd replay --namespace is also NGRAMD_NAMESPACE",
    "ngramd start --namespace-metrics is boolean, by default True",
    "ngramd tune --k-max is integer, by default 16",
    "ngramd vllm-config -k is integer, by default 8",
    "ngramd.integration.GroupDrafts is a _Tokens",
    "ngramd.integration.GroupDrafts is a tuple",
    "ngramd.shm.DraftOptions takes drafter by keyword, by default 'ngram'",
    "with custom_class_proposer.py, ngramd vllm-config : --speculative-config "
    """'{"method": "custom_class", "model": "ngramd.integration.VllmProposer", """
    """"num_speculative_tokens": 8}'""",
    "with speculator_config.py, ngramd vllm-config : --speculative-config "
    """'{"method": "ngramd", "num_speculative_tokens": 8}'""",
]


def test_every_fact_of_the_last_release_still_holds():
    pinned = Path(__file__).with_name(f"{RELEASE}.txt").read_text().splitlines()
    assert len(pinned) > 500
    assert sorted(set(pinned) - all_facts()) == CHANGED
