"""The model of vLLM's `suffix`. `tests/peer` compares it with the real one."""

import random

import pytest

from ngramd.cli.tune.vllm_suffix.proposer import VllmSuffixProposer
from tests.support.oracle import knotty_tokens, oracle_start


def run_request(proposer, history, k=3):
    request = proposer.open([])
    (draft,) = proposer.propose([request], [history], k).tolist()
    proposer.finish(request)
    return draft


@pytest.mark.parametrize("seed", range(4))
def test_a_growing_history_gives_its_latest_longest_match_filled_with_the_last_token(seed):
    rng = random.Random(seed)
    text, length = knotty_tokens(rng, 2500), seed * 100
    proposer = VllmSuffixProposer(corpus_tokens=0)
    request = proposer.open(text[:length])
    while new_tokens := text[length : length + rng.randint(1, 20)]:
        length += len(new_tokens)
        history = text[:length]
        copied = history[oracle_start(history, 1, 24, "latest") :]
        expected = (copied + history[-1:] * 5)[:5]
        assert proposer.propose([request], [new_tokens], 5).tolist() == [expected]


def test_a_row_with_no_new_tokens_gets_no_draft():
    proposer = VllmSuffixProposer()
    requests = [proposer.open([1, 2, 1]), proposer.open([1, 2])]
    assert proposer.propose(requests, [[], [1]], 2).tolist() == [[], [2, 1]]


def test_only_finished_responses_vote_and_a_tie_goes_to_the_later():
    proposer = VllmSuffixProposer()
    proposer.propose([proposer.open([])], [[1, 2, 9]], 0)
    assert run_request(proposer, [1, 2]) == [2, 2, 2]
    for response in ([1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 6, 7]):
        run_request(proposer, response)
    assert run_request(proposer, [1, 2]) == [3, 5, 2]


@pytest.mark.parametrize(("corpus_tokens", "draft"), [(12, [3, 4, 5]), (11, [2] * 3), (0, [2] * 3)])
def test_a_full_corpus_forgets_its_oldest_response(corpus_tokens, draft):
    proposer = VllmSuffixProposer(corpus_tokens)
    run_request(proposer, [1, 2, 3, 4, 5])
    run_request(proposer, [6, 7, 8, 9, 10])
    assert run_request(proposer, [1, 2]) == draft
