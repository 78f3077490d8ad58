"""Check trees and their masks against plain oracles."""

import ctypes
import heapq
import itertools
import random

import numpy as np
import pytest

from ngramd.cli.replay.engine import count_accepted
from ngramd.daemon.corpus.store.layout import CorpusMemory
from ngramd.daemon.drafters.interface import Request, Turn
from ngramd.daemon.drafters.suffix import drafting
from ngramd.daemon.drafters.suffix.candidates import UNCHECKED, candidate_at, check_hints
from ngramd.daemon.drafters.suffix.drafter import DRAFTER, Workspace
from ngramd.daemon.drafters.suffix.gathering import probe, start_probing
from ngramd.daemon.drafters.suffix.indexing import drop_table, extend_table, uncounted_len
from ngramd.integration.sglang.masks import unpack_masked
from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.control import read_status
from ngramd.shm.limits import DRAFT_LEN_MAX, WORKERS_MAX
from ngramd.shm.native.compiler import compile_entry
from ngramd.shm.native.memory import address_of, copy_bytes, struct_at
from ngramd.shm.native.token_buffer import release, reserve
from ngramd.shm.options import PROBABILITY_SCALE, EngineOptions
from ngramd.shm.wire.records import CONFIDENCE_SCALE, Reply
from tests.support.suffix_traffic import forked_text, novel_text, paths_of, respond, suffix

REQUEST_BYTES = ctypes.sizeof(Request)


def index_history(address, tokens, length):
    request = struct_at(Request, address)
    state, history = drafting.state_of(request), request.history
    drop_table(state.index)
    release(history)
    reserve(history, length)
    copy_bytes(history.span.address, tokens, 4 * length)
    history.length = request.prompt_len = state.index.settled_len = length
    while uncounted_len(state.index, length):
        scratch = struct_at(Workspace, request.workspace).count_scratch
        extend_table(state.index, scratch, history, 0, 1 << 40)


def list_children(original, path_address, out_address):
    """Force a draft along a path, and list what it could take next."""
    space = struct_at(Workspace, struct_at(Request, original).workspace)
    request, draft = space.scratch_request, space.drafts[0]
    path, out = struct_at(Reply, path_address), struct_at(Reply, out_address)
    copy_bytes(address_of(request), original, REQUEST_BYTES)
    drafting.set_up(draft, request, space.turn, space.empty_bucket)
    drafting.begin(draft, request)
    for depth in range(path.length + 1):
        out.length, occurrence, probability = 0, draft.cursor.current, np.float32(0)
        if drafting.is_worth_copying(draft, space.scorers[1]):
            probability = draft.copy_odds / (draft.copy_odds + np.float32(1))
            out.tokens[0] = draft.copied_token
            out.confidences[0] = drafting._confidence_of(probability)
            out.length = 1
        else:
            start_probing(draft.candidates, draft.sources, draft.window)
            while probe(draft.candidates, draft.sources, draft.window):
                pass
            drafting.read_tables(draft, request)
            check_hints(draft.candidates, draft.sources, draft.window)
            _, total_odds = drafting.score_candidates(draft, space.scorers[1])
            for number in range(draft.candidates.count):
                one = candidate_at(draft.candidates, number)
                if one.token != UNCHECKED:
                    out.tokens[out.length] = one.token
                    out.confidences[out.length] = drafting._confidence_of(one.odds / total_odds)
                    out.length += 1
                    if one.token == path.tokens[depth]:
                        occurrence, probability = one.best, one.odds / total_odds
        if depth < path.length:
            drafting._move_past(draft, path.tokens[depth], occurrence)
            drafting._add_token(draft, path.tokens[depth], probability)


class Oracle:
    """The oracle shares the scorer with the drafter, but starts from the root for every node."""

    def __init__(self):
        self.corpus = CorpusMemory(1 << 20)
        self.space = DRAFTER.new_workspace(self.corpus)
        self.space.turn = Turn(DRAFT_LEN_MAX)
        self.request = Request(workspace=ctypes.addressof(self.space))
        drafting.State.from_buffer(self.request.own).wants_trees = True

    def children(self, path):
        given, out = Reply(length=len(path), tokens=path), Reply()
        compile_entry(list_children)(*map(ctypes.addressof, (self.request, given, out)))
        return zip(out.tokens[: out.length], out.confidences, strict=False)

    def best_first(self, history, k, minimum):
        """Return each node's path and confidence, likeliest first."""
        tokens = np.array(history, np.int32)
        address = ctypes.addressof(self.request)
        compile_entry(index_history)(address, tokens.ctypes.data, len(tokens))
        frontier, serials, taken = [], itertools.count(), []
        path, cumulative = (), PROBABILITY_SCALE
        while len(taken) < k:
            for token, confidence in self.children(path):
                probability = cumulative * confidence // CONFIDENCE_SCALE
                heapq.heappush(frontier, (-probability, next(serials), (*path, token), confidence))
            if not frontier or -frontier[0][0] < minimum * PROBABILITY_SCALE:
                break
            negative, _, path, confidence = heapq.heappop(frontier)
            cumulative = -negative
            taken.append((path, confidence))
        return taken


def draft_once(client, history, k, **options):
    request = client.open(history, suffix(**{"tree": True} | options))
    drafts = client.propose([request], [[]], k)
    client.finish(request)
    return drafts


@pytest.fixture(scope="module")
def oracle():
    return Oracle()


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_of_trees_is_what_plain_best_first_growth_gives(client, oracle, seed):
    rng, branched = random.Random(seed), 0
    for k in (1, 2, 8, 64, DRAFT_LEN_MAX):
        histories = [forked_text(rng, rng.choice([5, 60, 700])) for _ in range(20)]
        minimums = rng.choices([0, 0, 0.01, 0.2], k=len(histories))
        options = [suffix(tree=True, min_confidence=minimum) for minimum in minimums]
        requests = list(map(client.open, histories, options))
        drafts = client.propose(requests, [[]] * len(requests), k)
        for row, paths in enumerate(paths_of(drafts)):
            confidences = (drafts.confidences[row] * CONFIDENCE_SCALE).round().tolist()
            expected = oracle.best_first(histories[row], k, minimums[row])
            assert list(zip(paths, confidences, strict=False)) == expected
            assert len(set(paths)) == len(paths)
            branched += len(set(map(len, paths))) < len(paths)
    assert branched > 15


@pytest.mark.parametrize("seed", range(3))
def test_a_mask_marks_each_node_and_its_ancestors(client, seed):
    rng = random.Random(seed)
    for k, tree in itertools.product((1, 3, 12, 65, DRAFT_LEN_MAX), (False, True)):
        limits = rng.choices([None, None, 0, 2], k=6)
        options = [
            suffix(tree=tree and row > 0, max_draft_tokens=n) for row, n in enumerate(limits)
        ]
        requests = [client.open(forked_text(rng, 200), one) for one in options]
        drafts, nodes = client.propose(requests, [[]] * 6, k), k + 1
        unpacked = unpack_masked(drafts)
        tokens = np.frombuffer(unpacked, np.int64, 6 * nodes).reshape(6, nodes)
        masks = np.frombuffer(unpacked, np.uint8, offset=tokens.nbytes).reshape(6, nodes, nodes)
        for row, draft in enumerate(drafts.tolist()):
            links = drafts.parents[row].tolist()
            assert tokens[row].tolist() == [0, *draft] + [0] * (k - len(draft))
            parents = [None, *(link + 1 for link in links[: len(draft)]), *range(len(draft), k)]
            expected = np.zeros((nodes, nodes), np.uint8)
            for node in range(nodes):
                ancestor = node
                while ancestor is not None:
                    expected[node, ancestor], ancestor = 1, parents[ancestor]
            assert (masks[row] == expected).all()


@pytest.mark.parametrize("seed", range(20))
def test_each_limit_cuts_a_node_with_its_descendants(client, seed):
    rng = random.Random(seed)
    history = forked_text(rng, 400)
    whole = draft_once(client, history, 40)
    (paths,) = paths_of(whole)
    token, depth = rng.choice(paths)[-1], rng.randint(0, 3)
    for options, is_kept in [
        ({"banned_tokens": [token]}, lambda path: token not in path),
        ({"stop_tokens": [token]}, lambda path: token not in path[:-1]),
        ({"vocab_size": token + 1}, lambda path: max(path) <= token),
        ({"max_model_len": len(history) + depth}, lambda path: len(path) <= depth),
        ({"max_draft_tokens": 5 * depth}, lambda path: path in paths[: 5 * depth]),
    ]:
        cut, kept = draft_once(client, history, 40, **options), list(filter(is_kept, paths))
        assert paths_of(cut) == [kept], options
        confidences = [whole.confidences[0, paths.index(path)] for path in kept]
        assert cut.confidences[0].tolist() == confidences + [0] * (40 - len(kept))
        assert (cut.parents[0, len(kept) :] == -1).all()


def test_near_a_responses_end_a_tree_is_wide_and_not_deep(client):
    history = forked_text(random.Random(1), 400)
    options = EngineOptions(drafter="suffix", min_confidence=0, tree=True, end_len=len(history) + 2)
    (paths,) = paths_of(client.propose([client.open(history, options)], [[]], 30))
    assert len(paths) > 1
    assert {len(path) for path in paths} == {1}


def test_a_chains_parents_count_up_with_or_without_a_tree_beside_it(client):
    history = [1, 2, 3, -9, 1, 2]
    chains = [client.open([1, 2, 3, 4, 5, -9, 1], suffix()), client.open([], DraftOptions())]
    expected = [[-1, 0, 1, -1, -1], [-1] * 5]
    assert client.propose(chains, [[2], []], 5).parents.tolist() == expected
    drafts = client.propose([*chains, client.open(history, suffix(tree=True))], [[]] * 3, 5)
    assert drafts.parents[:2].tolist() == expected
    assert drafts.parents.dtype == np.int32
    assert client.propose(chains, [[], []], 0).parents.shape == (2, 0)


def test_a_tree_holds_both_of_the_corpuss_continuations(client):
    stem, left, right = novel_text(6), novel_text(9, 1), novel_text(9, 2)
    for branch in (left, right) * 3:
        respond(client, "forks", stem + branch)
    (paths,) = paths_of(draft_once(client, stem, 16, namespace="forks"))
    assert {tuple(left[:3]), tuple(right[:3])} <= set(paths)
    assert paths_of(draft_once(client, stem, 16, namespace="others")) == [[]]


def test_a_tree_follows_a_prediction(client):
    text = novel_text(40)
    request = client.open([7], suffix(tree=True, prediction=text))
    assert paths_of(client.propose([request], [text[:1]], 8))[0][-1] == tuple(text[1:9])


def test_the_status_counts_a_trees_accepted_path(start_daemon, name):
    start_daemon(WORKERS_MAX)  # Its rings are the smallest.
    text, position, accepted = forked_text(random.Random(0), 900), 601, 0
    with Client.connect(name, None) as client:
        request, new_tokens = client.open(text[:600], suffix(tree=True)), text[600:601]
        while position < len(text) - 50:
            drafts = client.propose([request], [new_tokens], DRAFT_LEN_MAX)
            right = count_accepted(drafts.tolist()[0], drafts.parents[0].tolist(), text[position:])
            new_tokens = text[position : position + right + 1]
            assert right == 0 or tuple(new_tokens[:-1]) in paths_of(drafts)[0]
            assert tuple(new_tokens) not in paths_of(drafts)[0]
            position, accepted = position + right + 1, accepted + right
        client.propose([request], [new_tokens], 0)
        assert read_status(name).accepted_tokens == accepted > 100


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tree": True, "tie": "latest"}, ValueError, 'tree needs drafter="suffix"'),
        ({"drafter": "suffix", "tree": "no"}, TypeError, "tree must be true or false"),
    ],
)
def test_a_bad_tree_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        DraftOptions(**options)
