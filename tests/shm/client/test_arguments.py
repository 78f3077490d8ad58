"""Every form of argument that is allowed, and a clear refusal of the rest."""

import array
import sys

import numpy as np
import pytest
import torch

from ngramd.shm import Client, DraftOptions
from ngramd.shm.limits import HISTORY_LEN_MAX

ANY_MATCH = DraftOptions(prompt_lookup_min=1, prompt_lookup_max=8)
PADDED = [[9, 1, -1], [4, -1, -1]]


@pytest.fixture
def requests(client):
    return [client.open([1, 2, 3], ANY_MATCH), client.open([4, 5, 6], ANY_MATCH)]


@pytest.mark.parametrize(
    "new_tokens",
    [
        [[9, 1], [4]],
        PADDED,
        ((9, 1), range(4, 5)),
        [[np.int16(9), np.uint64(1)], np.array([4])],
        *(np.array(PADDED, dtype) for dtype in ("i1", "i2", "i4", "i8", ">i4", ">i8", "q")),
        np.asfortranarray(PADDED),
        np.array(PADDED, np.int32).repeat(2, axis=1)[:, ::2],
        np.array(PADDED[::-1])[::-1],
        np.frombuffer(b"\0" + np.array(PADDED).tobytes(), np.int64, offset=1).reshape(2, 3),
        torch.tensor(PADDED),
        torch.tensor(PADDED, dtype=torch.int32).T.contiguous().T,
    ],
)
def test_new_tokens_may_be_any_integer_rows(client, requests, new_tokens):
    assert client.propose(requests, new_tokens, 8).tolist() == [[2, 3, 9, 1], [5, 6, 4]]


@pytest.mark.parametrize(
    "prompt",
    [
        (1, 2, 3),
        range(1, 4),
        [np.int64(1), 2, 3],
        array.array("H", [1, 2, 3]),
        np.array([1, 2, 3], np.uint64),
        np.array([3, 0, 2, 0, 1], np.int32)[::-2],
        torch.tensor([1, 2, 3]),
    ],
)
def test_a_prompt_may_be_any_integer_sequence(client, prompt):
    assert client.propose([client.open(prompt, ANY_MATCH)], [[1]], 8).tolist() == [[2, 3, 1]]


def test_handles_and_k_may_be_numpy_integers(client, requests):
    drafts = client.propose(np.array(requests), [[1], [4]], np.int64(2))
    assert drafts.tolist() == [[2, 3], [5, 6]]
    client.finish(np.int64(requests[0]))


@pytest.mark.parametrize(
    ("new_tokens", "k", "error", "cause"),
    [
        ([[7], [1.0]], 4, TypeError, r"new_tokens\[1\]\[0\] must be an integer, not float"),
        ([[7], [True]], 4, TypeError, "not bool"),
        ([[7], [None]], 4, TypeError, "not NoneType"),
        ([[7], "12"], 4, TypeError, "not str"),
        ([[7], b"12"], 4, TypeError, "not bytes"),
        ([[7], {1}], 4, TypeError, "not set"),
        ([7, 7], 4, TypeError, r"new_tokens\[0\] must be a sequence"),
        (None, 4, TypeError, "must be a sequence"),
        ([[7], [2**31]], 4, ValueError, "not 2147483648"),
        ([[7], [-(2**31) - 1]], 4, ValueError, "not -2147483649"),
        ([[7], [10**5000]], 4, ValueError, "bit number"),
        ([[7], [-1, 5]], 4, ValueError, "token after -1"),
        ([[7]], 4, ValueError, "1 rows for 2 requests"),
        (np.array([[7], [2**32 + 5]]), 4, ValueError, "not 4294967301"),
        (np.array([[7], [2**64 - 1]], np.uint64), 4, ValueError, "not 18446744073709551615"),
        (np.array([[7, 7], [-1, 5]]), 4, ValueError, "token after -1"),
        (np.ones((2, 1), np.float32), 4, TypeError, "not float32"),
        (np.ones((2, 1), bool), 4, TypeError, "not bool"),
        (np.ones(2, int), 4, ValueError, "2 dimension"),
        (np.ones((3, 1), int), 4, ValueError, "3 rows for 2 requests"),
        ([[7], [7]], -1, ValueError, "k must be from 0 to 256"),
        ([[7], [7]], 257, ValueError, "k must be from 0 to 256"),
        ([[7], [7]], 2.0, TypeError, "k must be an integer"),
        ([[7], [7]], True, TypeError, "k must be an integer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_step_changes_no_history(client, requests, new_tokens, k, error, cause):
    with pytest.raises(error, match=cause):
        client.propose(requests, new_tokens, k)
    assert client.propose(requests, [[1], [4]], 8).tolist() == [[2, 3, 1], [5, 6, 4]]


def test_only_this_clients_open_handles_are_taken(client, daemon, requests):
    finished = client.open([1])
    client.finish(finished)
    client.open([1])  # Into the same slot.
    with Client.connect(daemon.name) as other:
        foreign = other.open([1])
    for handle in (finished, foreign, 0, -1, 2**70):
        with pytest.raises(ValueError, match=f"{handle} is not an open request"):
            client.propose([requests[0], handle], [[7], [7]], 1)
        with pytest.raises(ValueError, match=f"{handle} is not an open request"):
            client.finish(handle)
    with pytest.raises(ValueError, match="twice"):
        client.propose([requests[0], requests[0]], [[7], [7]], 1)
    with pytest.raises(TypeError, match="handle"):
        client.propose(["a"], [[7]], 1)
    assert client.propose(requests, [[1], [4]], 8).tolist() == [[2, 3, 1], [5, 6, 4]]


@pytest.mark.parametrize(
    ("prompt", "error"),
    [
        ("text", TypeError),
        (None, TypeError),
        (5, TypeError),
        ([1, 2.5], TypeError),
        ([[1]], TypeError),
        ([1, 2**31], ValueError),
        (np.array([2**40]), ValueError),
        (np.array([1.0]), TypeError),
        (np.ones((1, 2), int), ValueError),
        (range(10**12), ValueError),
        (np.broadcast_to(1, 10**12), ValueError),
    ],
)
def test_a_refused_prompt_leaves_the_client_usable(client, prompt, error):
    with pytest.raises(error, match="prompt_tokens"):
        client.open(prompt)
    assert client.propose([client.open([1, 2], ANY_MATCH)], [[1]], 8).tolist() == [[2, 1]]


def test_a_history_works_up_to_its_limit_and_is_refused_past_it(client):
    request = client.open(np.arange(HISTORY_LEN_MAX - 1), ANY_MATCH)
    last = HISTORY_LEN_MAX - 2
    assert client.propose([request], [[last - 1]], 4).tolist() == [[last, last - 1]]
    with pytest.raises(ValueError, match=f"past {HISTORY_LEN_MAX} tokens"):
        client.propose([request], [[1]], 4)


def test_steps_leak_no_references(client, requests):
    rows = [[300_000], [300_001]]
    matrix = np.array(rows)
    watched = [requests, requests[0], rows, rows[0], rows[0][0], matrix]
    before = list(map(sys.getrefcount, watched))
    blocks = sys.getallocatedblocks()
    for _ in range(2000):
        client.propose(requests, rows, 8).tolist()
        client.propose(requests, matrix, 8).tolist()
    assert list(map(sys.getrefcount, watched)) == before
    assert sys.getallocatedblocks() < blocks + 1000


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"drafter": "eagle"}, ValueError, "drafter"),
        ({"drafter": ""}, ValueError, "drafter must be one of .*, not ''"),
        ({"drafter": None}, ValueError, "drafter must be one of .*, not None"),
        ({"tie": "first"}, ValueError, "tie"),
        ({"tie": None}, ValueError, "tie must be one of .*, not None"),
        ({"prompt_lookup_min": None}, TypeError, "prompt_lookup_min must be an integer"),
        ({"prompt_lookup_max": None}, TypeError, "prompt_lookup_max must be an integer"),
        ({"min_confidence": None}, TypeError, "min_confidence must be a number"),
        ({"tree": None}, TypeError, "tree must be true or false"),
        ({"prompt_lookup_min": 0}, ValueError, "prompt_lookup_min"),
        ({"prompt_lookup_max": 1025}, ValueError, "prompt_lookup_max"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 3}, ValueError, "is above"),
        ({"prompt_lookup_min": "2"}, TypeError, "prompt_lookup_min"),
        ({"vocab_size": 0}, ValueError, "vocab_size"),
        ({"max_model_len": 1.5}, TypeError, "max_model_len"),
        ({"banned_tokens": "<image>"}, TypeError, "banned_tokens"),
        ({"max_draft_tokens": -1}, ValueError, "max_draft_tokens must be from 0"),
        ({"max_draft_tokens": 1.0}, TypeError, "max_draft_tokens must be an integer"),
        ({"stop_tokens": "</s>"}, TypeError, "stop_tokens"),
        ({"stop_tokens": range(2000)}, ValueError, "limit is 1024"),
    ],
)
def test_bad_options_are_refused_by_name(options, error, cause):
    with pytest.raises(error, match=cause):
        DraftOptions(**options)


@pytest.mark.parametrize("deadline_ms", [0, -1, float("nan"), float("inf"), "10", True])
def test_a_bad_deadline_is_refused(daemon, deadline_ms):
    with pytest.raises((TypeError, ValueError), match="deadline_ms"):
        Client.connect(daemon.name, deadline_ms)


@pytest.mark.parametrize("bad_name", ["", "a/b", "../x", "-x", "a b", "a\n", "é", "x" * 101])
def test_a_name_must_be_plain(bad_name):
    with pytest.raises(ValueError, match="not a daemon's name"):
        Client.connect(bad_name)
