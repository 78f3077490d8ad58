"""The tests of a group, over NCCL and with a GPU for each rank."""

import pytest
import torch

from tests.distributed.test_transfers import check_scenarios
from tests.support.processes import run_ranks

_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU per rank")
ranks = pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=_two_gpus)])


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@ranks
def test_every_rank_holds_the_oracles_drafts(ranks):
    result = run_ranks(
        ranks, "tests.distributed.test_ngram", "cuda", env={"VLLM_TEST_SAME_HOST": "1"}
    )
    assert "successfully passed!" in result.stdout


@ranks
def test_the_counts_of_copies_waits_and_allocations(ranks):
    check_scenarios(ranks, "cuda")
