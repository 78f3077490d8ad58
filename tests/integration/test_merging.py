"""The merge with a draft head: its rule, what it learns, and how it counts."""

import contextlib
import logging
import random

import numpy as np
import pytest
import torch

from benchmarks import hybrid_quality
from benchmarks.support.heads import Guesses, HeadTrace, as_drafted
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.integration.core.merging import merge_drafts
from ngramd.shm.admin.control import read_status
from ngramd.shm.client.engine_client import EngineClient
from tests.support.processes import unique_name
from tests.support.suffix_traffic import novel_text

WRONG = 7


def oracle(ours, thresholds, head, confidences):
    for position, token in enumerate(head):
        if ours[position] != token:
            return (
                ours if confidences[position] < thresholds[position] else head + ours[len(head) :]
            )
    return ours


@pytest.mark.parametrize("head_len", [1, 2, 3, 8])
def test_the_merge_is_the_oracles(head_len):
    rng, rows = torch.Generator().manual_seed(head_len), 500
    ours, head = (torch.randint(2, (rows, k), generator=rng) for k in (8, head_len))
    thresholds, confidences = torch.randint(4, (2, rows, head_len), generator=rng) / 3
    confidences[::50] = torch.nan
    expected = list(map(oracle, *(one.tolist() for one in (ours, thresholds, head, confidences))))
    merge_drafts(ours[:, :head_len], thresholds, head, confidences)
    assert ours.tolist() == expected


def test_the_stand_in_heads_guesses_after_a_wrong_one_are_not_the_truth():
    truth, guessed = np.array([[1, 2, 3], [1, 2, 3]]), np.array([[1, 9, 3], [1, 2, 3]])
    tokens, confidences = as_drafted(truth, guessed, np.full((2, 3), 0.9))
    assert tokens[:, :2].tolist() == [[1, 9], [1, 2]]
    assert [tokens[0, 2] == 3, tokens[1, 2] == 3, confidences[0, 2] > 0.8] == [False, True, False]


@pytest.fixture
def serve(daemon):
    """Return a function that gives a response's steps, and the engine's counters after it."""
    name, logger = unique_name(), logging.getLogger("ngramd")
    with contextlib.ExitStack() as resources:
        client = EngineClient.start(daemon.name, None, logger, None, True, name)
        resources.enter_context(client)

        def run(prompt, response, guessed, confidences=None):
            hybrid = hybrid_quality.Hybrid(client, 8, has_confidences=confidences is not None)
            guesses = Guesses(guessed, confidences or [0.5] * len(guessed))
            with hybrid.serving(RecordedRequest([np.array(prompt)], response)) as draft:
                steps = hybrid_quality.count_steps(response, guesses, draft)
            return steps, read_status(daemon.name).by_engine[name]

        yield run


def copy_with_edits(seed, every):
    """Return a prompt, and a response that copies it but for one token in `every`."""
    prompt, others = novel_text(1200, seed), novel_text(1200, seed, lowest=2_000_000)
    return prompt, [others[n] if n % every == every - 1 else one for n, one in enumerate(prompt)]


def test_where_both_are_right_we_go_on_past_the_head_and_each_gets_its_share(serve):
    text = novel_text(1 + 9 * 40, seed=71)
    steps, usage = serve(text, text, text)
    assert (steps, usage.drafted_tokens, usage.accepted_tokens) == (40, 8 * 40, 8 * 40)
    assert usage.head_accepted_tokens == 3 * 40


def test_with_nothing_to_add_the_steps_and_the_accepted_tokens_are_the_heads(serve):
    text = novel_text(1 + 4 * 50, seed=72)
    steps, usage = serve([1, 2, 3], text, text)
    assert (steps, usage.accepted_tokens, usage.head_accepted_tokens) == (50, 150, 150)


@pytest.mark.parametrize("confidence", [None, 0.999])
def test_a_head_that_is_always_wrong_is_soon_overruled_however_sure_it_is(serve, confidence):
    prompt, response = copy_with_edits(73, every=30)
    confidences = confidence and [confidence] * len(response)
    steps, usage = serve(prompt, response, [WRONG] * len(response), confidences)
    assert len(response) / steps > 4.5
    assert usage.head_accepted_tokens == 0


@pytest.mark.parametrize("confidence", [None, 0.001])
def test_a_head_that_is_always_right_is_soon_trusted_however_unsure_it_is(serve, confidence):
    """Each edit falls where we would draft the copy's token with confidence."""
    for seed in (74, 75):
        prompt, response = copy_with_edits(seed + 2 * bool(confidence), every=11)
        steps, usage = serve(prompt, response, response, confidence and [confidence] * 1200)
    assert usage.head_accepted_tokens > 0.98 * 3 * (usage.steps - 2)
    assert len(response) / steps > 4


def test_the_benchmark_counts_only_requests_with_guesses_and_stores_the_others():
    text, rng = novel_text(200, lowest=10), random.Random(0)
    requests = [RecordedRequest([np.array([1, 2])], text)] * 2
    guessed = [token if rng.random() < 0.5 else WRONG for token in text]
    trace = HeadTrace(requests, {1: Guesses(guessed, [0.5] * 200)})
    assert hybrid_quality.rate_of_head(trace) == pytest.approx(1.875, abs=0.2)
    assert hybrid_quality.rate_of_hybrid(trace, 8) > 6
