"""Test the `suffix` drafter on one request's own text: history, confidences and predictions."""

import itertools
import random

import numpy as np
import pytest

from ngramd.daemon.drafters.suffix.scorer import read_weights
from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.control import read_status
from ngramd.shm.limits import DRAFT_LEN_MAX, HISTORY_LEN_MAX, TOKEN_MAX
from scripts.scorer.simulation import simulate
from tests.support.processes import wait_until
from tests.support.suffix_traffic import decode, draft_after, novel_text, suffix


def source_file(lines, seed=0):
    """Return lines that look alike, as in code: few words, one indent and one ending."""
    rng = random.Random(seed)
    return [[10, *rng.choices(range(20, 50), k=rng.randint(3, 12)), 11] for _ in range(lines)]


def joined(lines):
    return list(itertools.chain.from_iterable(lines))


@pytest.mark.parametrize("length", [40, 300, 5000, 200_000])
def test_a_passage_of_the_history_is_copied(client, length):
    text = novel_text(length)
    for start in (0, length // 2, length - 20):
        assert draft_after(client, None, text + text[start:][:6]) == text[start + 6 :][:8]


def test_no_passage_is_missed_for_a_bucket_that_overflowed(client):
    text = novel_text(3000)
    for start in range(0, 600, 3):
        assert draft_after(client, None, text + text[start:][:6]) == text[start + 6 :][:8]


def test_the_longest_match_beats_a_later_and_shorter_one(client):
    context = novel_text(30)
    history = [*context, 1, *novel_text(50, 1), *context[-2:], 2, *novel_text(50, 2), *context]
    assert draft_after(client, None, history, k=1) == [1]


def test_the_commoner_successor_beats_the_latest(client):
    fillers = iter(novel_text(100))
    history = joined([next(fillers), 7, successor, next(fillers)] for successor in [1] * 9 + [2])
    assert draft_after(client, None, [*history, next(fillers), 7], k=1) == [1]


def test_text_of_few_symbols_is_told_apart_by_long_contexts(client):
    """Mimic a byte-level tokenizer. Only the twelfth token back tells what comes next."""
    rng = random.Random(0)
    stem, firsts = rng.choices(range(10, 14), k=11), range(20, 32)
    words = {first: [first, *stem, first + 100] for first in firsts}
    history = joined(words[first] for first in rng.choices(firsts, k=300))
    history += words[20] * 2 + words[21] * 2
    for word in words.values():
        assert draft_after(client, None, [*history, 7, *word[:-1]], k=1) == word[-1:]


@pytest.mark.parametrize("period", [[0], [TOKEN_MAX, 0], [5, 6, 7]])
def test_a_loop_is_drafted_past_the_end_of_the_history(client, period):
    expected = (period * DRAFT_LEN_MAX)[:DRAFT_LEN_MAX]
    assert draft_after(client, None, period * 30, k=DRAFT_LEN_MAX) == expected


@pytest.mark.parametrize("seed", range(5))
def test_a_tokens_only_successor_is_drafted_and_never_an_unseen_token(client, seed):
    rng = random.Random(seed)
    history, request, checked = [], client.open([], suffix()), 0
    for _ in range(400):
        start = len(history)
        for _ in range(rng.randint(1, 4)):  # An even token has one successor.
            is_even = history and history[-1] % 2 == 0
            history.append(history[-1] + 1 if is_even else rng.randrange(300))
        (draft,) = client.propose([request], [history[start:]], 4).tolist()
        successors = {b for a, b in itertools.pairwise(history) if a == history[-1]}
        assert set(draft) <= set(history)
        assert draft or not successors
        if len(successors) == 1 and history.count(history[-1]) > 3:
            assert draft[0] in successors
            checked += 1
    assert checked > 5


def test_a_growing_history_stays_indexed_as_its_table_is_replaced(client):
    text = novel_text(20_000)
    request = client.open([], suffix())
    for start in range(0, len(text), 100):
        client.propose([request], [text[start : start + 100]], 1)
    assert client.propose([request], [text[50:55]], 8).tolist() == [text[55:63]]


def test_a_prompt_that_is_not_indexed_yet_is_drafted_from(daemon):
    text = novel_text(300_000)
    with Client.connect(daemon.name, deadline_ms=10_000) as client:
        assert draft_after(client, None, text + text[250_000:250_020]) == text[250_020:250_028]


def test_min_confidence_ends_a_draft_where_the_cumulative_probability_falls_below_it(client):
    history = joined(source_file(100))
    cuts = set()
    for end, minimum in itertools.product(range(500, 530), (0.02, 0.1, 0.5, 1)):
        requests = [client.open(history[:end], suffix(min_confidence=p)) for p in (0, minimum)]
        drafts = client.propose(requests, [[], []], 8)
        whole, cut = drafts.tolist()
        assert cut == whole[: (np.cumprod(drafts.confidences[0], dtype=float) >= minimum).sum()]
        assert ((drafts.confidences > 0) == (drafts.tokens >= 0)).all()
        cuts.add(len(cut))
        for request in requests:
            client.finish(request)
    assert len(cuts) > 2


def test_a_long_match_is_more_confident_than_a_short_one_and_ngram_gives_none(client):
    text = novel_text(200)
    ngram = DraftOptions(prompt_lookup_min=2)
    cases = [(text[:2], suffix()), (text[:40], suffix()), (text[:40], ngram)]
    requests = [client.open(text + tail, options) for tail, options in cases]
    drafts = client.propose(requests, [[]] * 3, 3)
    short, long, none = drafts.confidences
    assert drafts.confidences.dtype == np.float32
    assert drafts.lengths.tolist() == [3, 3, 3]
    assert 0 < short[0] < long[0] <= 1
    assert not none.any()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"vocab_size": 103}, [100, 101, 102]),
        ({"stop_tokens": [101]}, [100, 101]),
        ({"max_model_len": 42}, [100]),
        ({"max_model_len": 42, "prediction": [1, 2, 3]}, [100]),
        ({}, [100, 101, 102, 103, 104]),
    ],
)
def test_a_draft_and_its_confidences_are_cut_by_the_requests_limits(client, options, expected):
    context = list(range(17))
    history = [*context, 100, 101, 102, 103, 104, -7, 105, *context[:-1]]
    drafts = client.propose([client.open(history, suffix(**options))], [context[-1:]], 5)
    assert drafts.tolist() == [expected]
    assert (drafts.confidences > 0).sum() == len(expected)


def test_a_placeholder_is_never_drafted(client):
    assert draft_after(client, None, [1, 2, 3, -5, -5, 4, 1, 2, 3]) == []


@pytest.mark.parametrize("edit", ["change", "insert", "delete", "delete many", "first line"])
def test_a_prediction_is_drafted_from_and_drafting_recovers_after_an_edit(client, edit):
    lines, (new_line,) = source_file(200), source_file(1, seed=1)
    edited = {
        "change": [*lines[:100], new_line, *lines[101:]],
        "insert": [*lines[:100], new_line, *lines[100:]],
        "delete": [*lines[:100], *lines[101:]],
        "delete many": [*lines[:50], *lines[150:]],
        "first line": [new_line, *lines[1:]],
    }[edit]
    response = joined(edited)
    options = DraftOptions(drafter="suffix", prediction=joined(lines))
    _, accepted = decode(client, options, [1, 2, 3], response, k=16)
    assert accepted > 0.9 * len(response)
    assert decode(client, suffix(), [1, 2, 3], response, k=16)[1] < 0.3 * len(response)


def test_a_prediction_does_not_run_on_into_the_prompt(client):
    request = client.open([7, 8, 9], suffix(prediction=np.array([1, 2, 3])))
    assert client.propose([request], [[1]], 8).tolist() == [[2, 3]]


@pytest.mark.long  # It compiles the drafter again, with no cache.
def test_the_simulation_that_fits_the_weights_drafts_a_copied_prompt():
    text = np.array(novel_text(200), np.int32)
    outcome = simulate([(text, text)], read_weights(False), has_corpus=True, recorded_share=1)
    assert outcome.tokens_per_step > 4
    assert outcome.copies.is_right.any()


def test_finished_requests_give_their_memory_back(start_daemon, name):
    start_daemon(1)
    with Client.connect(name, None) as client:
        request = client.open(novel_text(50_000), suffix("a"))
        client.propose([request], [[1]], 1)
        assert 4 * 50_000 < read_status(name).memory_bytes <= 40 * 50_000
        client.finish(request)
        wait_until(lambda: read_status(name).memory_bytes == 0)


def test_with_no_memory_for_a_table_the_history_is_still_drafted_from(start_daemon, name):
    start_daemon(1, memory_limit_bytes=1 << 20)
    text = novel_text(100_000)
    with Client.connect(name, None) as client:
        assert draft_after(client, None, text + text[:20]) == text[20:28]
        assert draft_after(client, None, text * 4) == []  # No room for the history either.
        assert draft_after(client, None, text[:50] + text[:20]) == text[20:28]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"min_confidence": 1.5}, ValueError, "min_confidence must be from 0 to 1"),
        ({"min_confidence": float("nan")}, ValueError, "min_confidence must be from 0 to 1"),
        ({"min_confidence": "0.1"}, TypeError, "min_confidence must be a number"),
        ({"namespace": ""}, ValueError, "1 to 255 bytes"),
        ({"namespace": "é" * 128}, ValueError, "1 to 255 bytes in UTF-8, not 256"),
        ({"namespace": "\ud800"}, ValueError, "surrogate"),
        ({"namespace": b"a"}, TypeError, "must be a string"),
        ({"prediction": "text"}, TypeError, "prediction must be a sequence"),
        ({"prediction": [1, 2**31]}, ValueError, r"prediction\[1\]"),
        ({"prediction": range(HISTORY_LEN_MAX + 1)}, ValueError, "a history holds at most"),
        ({"drafter": "ngram", "namespace": "a"}, ValueError, 'namespace needs drafter="suffix"'),
        ({"drafter": "ngram", "prediction": [1]}, ValueError, 'prediction needs drafter="suffix"'),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        DraftOptions(**{"drafter": "suffix"} | options)
