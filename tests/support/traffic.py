"""Seeded traffic for a `Client` or a `GroupProposer`, with the oracle's drafts beside it."""

import random

from ngramd.shm import Client, DraftOptions
from tests.support.oracle import knotty_tokens, oracle_draft, random_options

SUFFIX = DraftOptions(drafter="suffix", namespace="traffic", min_confidence=0)


class Request:
    def __init__(self, proposer, rng, prompt_len):
        self.options, self.tokens, self.length = self.invent(rng, prompt_len)
        self.handle = proposer.open(self.tokens[: self.length], self.options)

    def invent(self, rng, prompt_len):
        return (
            random_options(rng),
            knotty_tokens(rng, prompt_len + rng.randint(10, 300)),
            prompt_len,
        )

    def advance(self, count):
        new_tokens = self.tokens[self.length : self.length + count]
        self.length += len(new_tokens)
        return new_tokens

    def expected_draft(self, k):
        return oracle_draft(self.tokens[: self.length], self.options, k)


class LoopingRequest(Request):
    """For `suffix`, which has no oracle: its text is a loop, so only one draft is right."""

    def invent(self, rng, prompt_len):
        self.loop = rng.sample(range(1000, 1_000_000), rng.randint(3, 9))
        prompt_len = max(prompt_len, 30)
        return SUFFIX, self.text(0, prompt_len + rng.randint(10, 300)), prompt_len

    def text(self, start, count):
        return [self.loop[place % len(self.loop)] for place in range(start, start + count)]

    def expected_draft(self, k):
        return self.text(self.length, k)


REQUESTS = {"ngram": Request, "suffix": LoopingRequest}


class Traffic:
    """Requests come and go, and each step takes most of them, in a new order."""

    def __init__(
        self,
        proposer,
        seed,
        open_requests,
        prompt_lens=(0, 1, 30, 200, 1000, 1500),
        drafter="ngram",
    ):
        self.new_request = REQUESTS[drafter]
        self.proposer = proposer
        self.rng = random.Random(seed)
        self.open_requests = open_requests
        self.prompt_lens = prompt_lens
        self.requests = []
        self.finished = 0
        self.drafted = 0

    def step(self, k=None):
        """Return the drafts that came, and those that should have."""
        rng = self.rng
        while len(self.requests) < self.open_requests:
            self.requests.append(self.new_request(self.proposer, rng, rng.choice(self.prompt_lens)))
        batch = rng.sample(
            self.requests, len(self.requests) - rng.randint(0, len(self.requests) // 4)
        )
        k = rng.randint(1, 12) if k is None else k
        new_tokens = [request.advance(rng.choice([0, 1, 1, 2, 9])) for request in batch]
        drafts = self.proposer.propose([request.handle for request in batch], new_tokens, k)
        expected = [request.expected_draft(k) for request in batch]
        for request in batch:
            if request.length == len(request.tokens) or rng.random() < 0.01:
                self.proposer.finish(request.handle)
                self.requests.remove(request)
                self.finished += 1
        return drafts.tolist(), expected

    def check_steps(self, steps):
        for _ in range(steps):
            drafts, expected = self.step()
            assert drafts == expected
            self.drafted += sum(map(len, drafts))
        assert self.drafted > 0

    def step_is_whole(self):
        """Under a fault each draft must be right or empty. Return whether all were right."""
        drafts, expected = self.step()
        assert all(draft in ([], right) for draft, right in zip(drafts, expected, strict=True))
        return drafts == expected and any(expected)


def check_it_drafts(name):
    with Client.connect(name, deadline_ms=None) as client:
        Traffic(client, seed=0, open_requests=3).check_steps(10)
