"""Test the `suffix` drafter on responses that copy their prompt in another spelling."""

import ctypes
import itertools
import json
import random
import re
import zlib
from pathlib import Path

import numpy as np
import pytest

from ngramd.cli.replay.engine import count_accepted
from ngramd.daemon.drafters.suffix import alignment
from ngramd.daemon.drafters.suffix.edit_model import EditModel, deletion_logit, learn_deletion
from ngramd.daemon.drafters.suffix.respelling import Learner
from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.native.compiler import compile_entry
from ngramd.shm.native.memory import Span, struct_at, words
from tests.support.processes import wait_until
from tests.support.suffix_traffic import decode, novel_text, suffix

# Each splits text as one family of real tokenizers does.
TOKENIZERS = {
    "indent joins the newline": r"\d| ?[a-zA-Z]+| ?[^\s\da-zA-Z]+|\s+(?!\S)|\s",
    "each space is a token": r" ?\d+| ?[a-zA-Z]+| ?[^\s\da-zA-Z]+|\s",
    "newline joins punctuation": r"\d{1,3}| ?[a-zA-Z]+| ?[^\s\da-zA-Z]+[\r\n]*|\s*\n|\s+(?!\S)|\s",
}
NEWLINE, TAB, BACKSLASH, LETTER_N = 10, 11, 12, 13


def new_lines(count, seed=0):
    """Return lines of 2 to 9 tokens. No token comes twice, so only a copy can predict one."""
    rng, tokens = random.Random(seed), iter(novel_text(9 * count, seed))
    return [list(itertools.islice(tokens, rng.randint(2, 9))) for _ in range(count)]


def ended(lines, *ending):
    return [token for line in lines for token in (*line, *ending)]


def numbered(lines):
    """Put before each line a token of its own, as a tokenizer that groups digits would."""
    return ended(([100 + number, TAB, *line] for number, line in enumerate(lines)), NEWLINE)


def decode_together(client, options, pairs, k=8):
    """Decode each prompt's response in one batch. Return each one's drafts with confidences."""
    requests = [client.open(prompt, options) for prompt, _ in pairs]
    spans, results = [(0, 1)] * len(pairs), [[] for _ in pairs]
    while rows := [row for row, span in enumerate(spans) if span[1] < len(pairs[row][1])]:
        new_tokens = [pairs[row][1][slice(*spans[row])] for row in rows]
        drafts = client.propose([requests[row] for row in rows], new_tokens, k)
        for index, (row, draft) in enumerate(zip(rows, drafts.tolist(), strict=True)):
            end, parents = spans[row][1], drafts.parents[index].tolist() if options.tree else None
            accepted = count_accepted(draft, parents, pairs[row][1][end:])
            spans[row] = end, end + accepted + 1
            results[row].append((draft, drafts.confidences[index].tolist(), accepted))
    for request in requests:
        client.finish(request)
    return results


def tokens_per_step(client, prompt, response, k=8, **options):
    (steps,) = decode_together(client, suffix(**options), [(prompt, response)], k)
    return len(response) / len(steps)


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("spelling", ["crlf", "escaped", "numbered"])
def test_a_file_is_copied_in_another_spelling(client, spelling, tokenizer, tree):
    path = Path(__file__).with_name("copies") / f"copy-{spelling}-a.jsonl"
    record = json.loads(path.read_text())
    prompt, response = (
        [zlib.crc32(word.encode()) >> 2 for word in re.findall(TOKENIZERS[tokenizer], record[part])]
        for part in ("prompt", "response")
    )
    assert tokens_per_step(client, prompt, response, tree=tree) > 6


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("k", [32, DRAFT_LEN_MAX])
def test_one_draft_runs_across_many_lines(client, k, tree):
    lines = new_lines(300)
    pair = numbered(lines), ended(lines, BACKSLASH, LETTER_N)
    (steps,) = decode_together(client, suffix(tree=tree), [pair], k)
    assert steps[-2][2] > (k // 2 if tree else k - 1)


def test_confidences_follow_how_often_an_edit_is_made(client):
    rng, lines = random.Random(0), new_lines(600)
    response = ended([*line, TAB if rng.random() < 0.8 else BACKSLASH] for line in lines)
    (steps,) = decode_together(client, suffix(), [(ended(lines, NEWLINE), response)])
    tabs, others = [], []
    for draft, confidences, accepted in steps[len(steps) // 2 :]:
        for token, confidence in zip(draft[: accepted + 1], confidences, strict=False):
            (tabs if token in (TAB, BACKSLASH) else others).append(confidence)
    assert 0.6 < np.mean(tabs) < 0.85
    assert np.mean(others) > 0.95


@pytest.mark.parametrize("edit", ["change", "insert many", "delete", "delete many", "go back"])
def test_a_respelled_copy_goes_on_after_a_real_edit(client, edit):
    lines, others = new_lines(300), new_lines(12, seed=1)
    edited = {
        "change": [*lines[:100], others[0], *lines[101:]],
        "insert many": [*lines[:100], *others, *lines[100:]],
        "delete": [*lines[:100], *lines[101:]],
        "delete many": [*lines[:100], *lines[200:]],
        "go back": [*lines[200:], *lines[:100]],
    }[edit]
    (steps,) = decode_together(client, suffix(), [(numbered(lines), ended(edited, NEWLINE))])
    assert [accepted for _, _, accepted in steps[-50:-1]] == [8] * 49


def test_a_cursor_in_a_passage_that_only_looks_alike_moves_to_the_right_one(client):
    body, names = new_lines(4), iter(novel_text(200, lowest=2_000_000))
    blocks = [[[*line, next(names), *line] for line in body] for _ in range(40)]
    lines, edited = (ended(some) for some in (blocks, blocks[:10] + blocks[20:]))
    (steps,) = decode_together(client, suffix(), [(numbered(lines), ended(edited, NEWLINE))])
    assert np.mean([accepted for _, _, accepted in steps[-60:-1]]) > 7.5


@pytest.mark.parametrize("tree", [False, True])
def test_a_request_drafts_the_same_beside_others_that_respell_its_prompt(client, tree):
    lines, options = new_lines(60), suffix(tree=tree)
    pairs = [(numbered(lines), ended(lines, 20 + row, 50 + row)) for row in range(20)]
    for pair, steps in zip(pairs, decode_together(client, options, pairs), strict=True):
        assert [steps] == decode_together(client, options, [pair])
        assert {token for draft, _, _ in steps for token in draft} <= {*pair[0], *pair[1]}


@pytest.mark.parametrize("seed", range(10))
def test_a_draft_holds_only_tokens_of_its_history_whatever_the_edits(client, seed):
    """Few symbols make alignments ambiguous. The copy runs past both ends of the prompt."""
    rng = random.Random(seed)
    prompt = rng.choices([-5, *range(rng.choice([4, 30]))], k=rng.choice([40, 600]))
    rules = {token: rng.choices([-6, *range(25, 40)], k=rng.randint(0, 4)) for token in (0, 1)}
    response = [new for token in prompt * 2 for new in rules.get(token, [token])]
    request, length = client.open(prompt, suffix(tree=seed % 2 == 1)), 0
    while length < len(response):
        new_tokens = response[length : length + rng.choice([1, 4, 9, 9, 9, 40])]
        length += len(new_tokens)
        (draft,) = client.propose([request], [new_tokens], rng.choice([0, 8, 8, 64])).tolist()
        assert set(draft) <= {token for token in prompt + response[:length] if token >= 0}
    client.finish(request)


def test_only_a_respelled_copy_takes_memory_for_a_model_and_gives_it_back(start_daemon, name):
    start_daemon(1)
    lines, sizes = new_lines(50), []
    response = ended(lines, NEWLINE)
    with Client.connect(name, None) as client:
        for prompt in response, ended(lines, TAB):
            request = client.open(prompt, suffix())
            for start in range(0, 120, 3):
                client.propose([request], [response[start : start + 3]], 8)
            sizes.append(read_status(name).memory_bytes)
            client.finish(request)
            wait_until(lambda: read_status(name).memory_bytes == 0)
    assert sizes[1] - sizes[0] == ctypes.sizeof(Learner)


def test_with_no_memory_for_a_model_each_line_is_still_copied(start_daemon, name):
    start_daemon(1, memory_limit_bytes=1 << 20)
    lines = new_lines(100)
    prompt, response = (
        novel_text(200_000, lowest=2_000_000) + numbered(lines),
        ended(lines, NEWLINE),
    )
    with Client.connect(name, None) as client:
        _, accepted = decode(client, suffix(), prompt, response)
    assert 0.4 * len(response) < accepted < 0.85 * len(response)


def teach_and_align(model_address, alignment_address, prompt_span, tokens_span, logits_span, seed):
    """Give the model arbitrary weights, list its log odds in thousandths, and align from 1."""
    model, prompt = struct_at(EditModel, model_address), words(struct_at(Span, prompt_span))
    tokens, logits = words(struct_at(Span, tokens_span)), words(struct_at(Span, logits_span))
    for position in range(len(prompt)):
        learn_deletion(model, prompt, position, position % 2 == 0, seed >> position & 1 == 1)
    for index in range(len(logits)):
        logits[index] = 1000 * deletion_logit(model, prompt, index // 2, index % 2 == 1)
    scratch = struct_at(alignment.Alignment, alignment_address)
    alignment.align(scratch, model, prompt, 1, len(prompt), tokens)


def path_cost(logits, positions):
    """Return the cost of aligning tokens at these positions, or infinity if no edits give that."""

    def cost_of(position, is_in_edit, is_deleted):
        logit = logits[2 * position + is_in_edit] / 1000
        return np.logaddexp(0, -logit if is_deleted else logit)

    cost, start, is_inserting = 0, 1, False
    for position in positions:
        if position == alignment.NOT_KEPT:
            cost, is_inserting = cost + alignment.NEW_INSERTION_COST, True
            continue
        if position < start + is_inserting:  # An edit deletes at least one token.
            return np.inf
        cost += sum(cost_of(one, one > start, one < position) for one in range(start, position + 1))
        start, is_inserting = position + 1, False
    return cost + is_inserting * cost_of(start, False, True)


def test_an_alignment_is_the_cheapest_of_all():
    rng, entry, scratch = random.Random(0), compile_entry(teach_and_align), alignment.Alignment()
    for _ in range(200):
        prompt = np.array(rng.choices(range(3), k=rng.randint(1, 9)), np.int32)
        tokens = np.array(rng.choices(range(4), k=rng.randint(1, 4)), np.int32)
        model, logits = EditModel(), np.zeros(2 * len(prompt) + 2, np.int32)
        spans = [Span(array.ctypes.data, len(array)) for array in (prompt, tokens, logits)]
        entry(*map(ctypes.addressof, (model, scratch, *spans)), rng.getrandbits(9))
        choices = [[alignment.NOT_KEPT, *np.flatnonzero(prompt == token)] for token in tokens]
        costs = {path: path_cost(logits, path) for path in itertools.product(*choices)}
        assert (
            costs[tuple(scratch.positions[: len(tokens)])]
            < min(costs.values()) + alignment.TIE_MARGIN
        )
