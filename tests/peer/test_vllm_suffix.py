"""The model of vLLM's `suffix` gives the drafts of its real kernels.

The interpreter is slow, so responses are stored without drafting, and few steps are compared.
"""

import itertools
import random

import pytest

from ngramd.cli.tune.vllm_suffix.history import MATCH_LEN_MAX
from ngramd.cli.tune.vllm_suffix.proposer import DEFAULT_CORPUS_TOKENS, VllmSuffixProposer
from tests.peer.vllm_suffix import RealSuffixProposer, default_settings
from tests.support.oracle import knotty_tokens

BATCH = 3
MAX_MODEL_LEN = 512


class SideBySide:
    def __init__(self, k, corpus_tokens):
        self.k = k
        self.model = VllmSuffixProposer(corpus_tokens)
        settings = {"suffix_decoding_corpus_tokens": corpus_tokens}
        self.real = RealSuffixProposer(k, BATCH, MAX_MODEL_LEN, **settings)

    def open(self, prompt):
        request = self.model.open(prompt)
        assert self.real.open(prompt) == request
        return request

    def step(self, requests, new_tokens):
        drafts = self.model.propose(requests, new_tokens, self.k).tolist()
        assert drafts == self.real.propose(requests, new_tokens)
        return drafts

    def finish(self, *requests):
        self.real.finish(*requests)
        for request in requests:
            self.model.finish(request)

    def store(self, *responses, prompt=()):
        """Store responses that finish in one step."""
        requests = [self.open(list(prompt)) for _ in responses]
        self.model.propose(requests, responses, 0)
        for request, response in zip(requests, responses, strict=True):
            self.real.extend(request, response)
        self.finish(*requests)

    def draft(self, history):
        """Return the draft for a history. Its request then finishes, and is stored."""
        request = self.open(history[:-1])
        (draft,) = self.step([request], [history[-1:]])
        self.finish(request)
        return draft


def test_the_models_settings_are_vllms_defaults():
    defaults = default_settings()
    assert defaults["suffix_decoding_max_tree_depth"] == MATCH_LEN_MAX
    assert defaults["suffix_decoding_corpus_tokens"] == DEFAULT_CORPUS_TOKENS


def test_a_history_alone_with_ties_overlaps_and_long_repeats():
    rng = random.Random(0)
    both = SideBySide(8, corpus_tokens=0)
    for _ in range(6):
        texts = [knotty_tokens(rng, 250) for _ in range(BATCH)]
        cuts = [0, 1, *sorted(rng.sample(range(2, 250), 4))]
        requests = [both.open([]) for _ in texts]
        for start, end in itertools.pairwise(cuts):
            both.step(requests, [text[start:end] for text in texts])
        both.finish(*requests)


def test_matches_are_told_apart_only_up_to_the_longest_that_counts():
    both = SideBySide(1, corpus_tokens=0)
    for later_len, follower in ((MATCH_LEN_MAX - 1, 101), (MATCH_LEN_MAX, 102)):
        run = list(range(30))
        assert both.draft([*run, 101, *run[-later_len:], 102, *run]) == [follower]


def test_each_rule_of_the_corpus_at_its_default_size():
    both = SideBySide(3, DEFAULT_CORPUS_TOKENS)
    both.store([1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 6, 7])
    assert both.draft([1, 2]) == [3, 5, 2]  # The majority, then the later of a tie, then filling.
    assert both.draft([1, 2, 8, 1, 2]) == [8, 1, 2]  # The history wins a tie of lengths.
    both.store([14, 15, 16], prompt=[10, 11, 12, 13])
    assert both.draft([11, 12, 9, 11, 12, 13]) == [14, 15, 16]
    assert both.draft([10, 11]) == [11, 11, 11]  # Only three tokens of a prompt are kept.
    both.store([20, 21, 22, 23], [21, 22, 24, 25, 26], [21, 22, 24, 25, 26])
    assert both.draft([20, 21, 22]) == [24, 25, 26]  # Shorter matches that go on for longer.
    both.store([30, 31, 32, 33, 34], [31, 32, 35, 36, 37], [31, 32, 35, 36, 37])
    assert both.draft([30, 31, 32]) == [33, 34, 32]  # The longer match wins a tie of scores.


@pytest.mark.parametrize(("corpus_tokens", "draft"), [(12, [3, 4, 5]), (11, [2, 2, 2])])
def test_the_corpus_wraps_only_when_a_response_does_not_fit(corpus_tokens, draft):
    both = SideBySide(3, corpus_tokens)
    both.store([1, 2, 3, 4, 5], [6, 7, 8, 9, 10])
    assert both.draft([1, 2]) == draft


@pytest.mark.parametrize(("k", "corpus_tokens", "alphabet"), [(3, 48, 2), (4, 150, 3), (8, 600, 5)])
def test_votes_among_similar_responses_while_the_corpus_wraps(k, corpus_tokens, alphabet):
    rng = random.Random(corpus_tokens)
    both = SideBySide(k, corpus_tokens)
    theme = rng.choices(range(alphabet), k=80)

    def variation(length):
        start = rng.randrange(20)
        tokens = theme[start : start + length]
        return [token if rng.random() < 0.9 else rng.randrange(alphabet) for token in tokens]

    stored = 0
    for _ in range(14):
        responses = [variation(rng.choice([1, 8, 20, 40, 60])) for _ in range(BATCH)]
        both.store(*responses, prompt=variation(rng.randrange(6)))
        stored += sum(map(len, responses))
        histories = [variation(rng.choice([2, 3, 5, 9, 30])) for _ in range(BATCH)]
        requests = [both.open(history[:-1]) for history in histories]
        both.step(requests, [history[-1:] for history in histories])
        both.finish(*requests)
    assert stored > corpus_tokens
