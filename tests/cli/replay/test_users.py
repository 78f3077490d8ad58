"""A log's users are found in the usual fields."""

import json

import pytest

from ngramd.cli.logs.fields import FieldNames
from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.cli.logs.traces import Log
from tests.support.logs import as_jsonl, message, write_byte_tokenizer

PAIR = {"prompt": "a", "response": "b"}
SENT = {"messages": [message("user", "a")]}
CHAT = [message("user", "a"), message("assistant", "b")]
ANSWER = {"choices": [{"message": message("assistant", "b")}]}
NAMES = ["ada", "bob", "ada"]


@pytest.fixture
def read(tmp_path):
    def requests(records, namespace_field=None, **names):
        (tmp_path / "log").write_text(as_jsonl(records))
        tokenizer = Tokenizer(str(write_byte_tokenizer(tmp_path)))
        paths, fields = [tmp_path / "log"], FieldNames(**names)
        return list(Log(paths, tokenizer, fields=fields, namespace_field=namespace_field))

    return requests


@pytest.mark.parametrize(
    "record_of",
    [
        lambda who: PAIR | {"user": who},
        lambda who: PAIR | {"Tenant-ID": who},
        lambda who: PAIR | {"user": {"id": who}},
        lambda who: {"user": "a", "assistant": "b", "userId": who},
        lambda who: {"obj": {"text": "a", "user": who}, "out": {"text": "b"}},
        lambda who: {"conversation": CHAT, "user": who},
        lambda who: {"request": SENT | {"user": who}, "response": ANSWER},
        lambda who: {"request": json.dumps(SENT | {"user": who}), "response": ANSWER},
        lambda who: {"request": SENT | {"metadata": {"user_id": who}}, "response": ANSWER},
        lambda who: {
            "attributes": {
                "gen_ai.input.messages": CHAT[:1],
                "gen_ai.output.messages": CHAT[1:],
                "enduser.id": who,
            }
        },
    ],
)
def test_the_user_is_found_in_each_shape(read, record_of):
    assert [request.user for request in read(map(record_of, NAMES))] == NAMES


def test_it_is_found_in_a_batch_and_in_what_select_leaves_out(read):
    inputs = [{"custom_id": n, "body": SENT | {"user": who}} for n, who in enumerate(NAMES)]
    outputs = [{"custom_id": n, "response": {"body": ANSWER}} for n in range(3)]
    assert [request.user for request in read(inputs + outputs)] == NAMES
    records = [{"call": PAIR, "team_id": who} for who in NAMES]
    assert [request.user for request in read(records, select=".call")] == NAMES


def test_text_is_no_user(read):
    for record, names in [
        ({"user": "a", "assistant": "b"}, {}),
        ({"customer": "a", "agent": "b"}, {"prompt": ("customer",), "response": "agent"}),
        ({"messages": CHAT, "tools": [{"user_id": "ada"}]}, {}),
    ]:
        assert [request.user for request in read([record], **names)] == [None]


def test_users_differ_in_any_field_and_a_secret_is_known_by_a_number(read):
    records = [PAIR | {"user": "app", "cache_salt": salt} for salt in NAMES]
    assert [one.user for one in read(records)] == ["key 1 app", "key 2 app", "key 1 app"]
    assert [one.tenant for one in read(records, "cache_salt")] == ["key 1", "key 2", "key 1"]
