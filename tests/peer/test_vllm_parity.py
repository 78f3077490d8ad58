"""Drafts equal those of vLLM's real `NgramProposer`, and of the oracle."""

import random

import numpy as np
import pytest

from benchmarks.peers.vllm_peer import new_vllm_proposer
from ngramd.shm import DraftOptions
from tests.support.oracle import knotty_tokens, oracle_draft

BATCH = 24
MAX_MODEL_LEN = 3000


@pytest.mark.parametrize("k", [1, 15])
@pytest.mark.parametrize("lookup", [(1, 1), (1, 8), (2, 4), (5, 5), (5, 15), (3, 40), (20, 100)])
def test_drafts_equal_vllms_on_ties_overlaps_and_long_repeats(client, lookup, k):
    rng = random.Random(str((lookup, k)))
    vllm = new_vllm_proposer(*lookup, k, MAX_MODEL_LEN, BATCH)
    options = DraftOptions(
        prompt_lookup_min=lookup[0], prompt_lookup_max=lookup[1], max_model_len=MAX_MODEL_LEN
    )
    tokens = np.array([knotty_tokens(rng, MAX_MODEL_LEN) for _ in range(BATCH)], np.int32)
    lengths = np.resize(np.array([0, 7, 300, 990, 2000, MAX_MODEL_LEN - 90], np.int32), BATCH)
    requests = [client.open(row[:n], options) for row, n in zip(tokens, lengths, strict=True)]
    drafted = 0
    for step in range(100):
        new_tokens = [
            row[n : n + rng.randint(1, 4)].tolist() for row, n in zip(tokens, lengths, strict=True)
        ]
        lengths += [len(row) for row in new_tokens]
        drafts = client.propose(requests, new_tokens, k).tolist()
        assert drafts == vllm.propose(k, new_tokens, lengths, tokens)
        row = step % BATCH
        assert drafts[row] == oracle_draft(tokens[row, : lengths[row]].tolist(), options, k)
        drafted += sum(map(bool, drafts))
    assert drafted > 100
    assert lengths.max() == MAX_MODEL_LEN
